#include "data/files/records.h"

#include <algorithm>

#include "common/base/files.h"
#include "data/bridge/call.h"

namespace hone::data {
namespace {

void for_each_whole_line(const fs::path& file, const RecordVisitor& visit) {
  RecordSource{file}.read(HoneFraming::kLines, [&](std::int64_t line, std::string_view text) {
    if (find_undecoded(line, text)) refuse("{}, line {}: it is not UTF-8", file.string(), line);
    return visit(line, text);
  });
}

}  // namespace

void RecordSource::read(HoneFraming framing, const RecordVisitor& visit, char separator) const {
  // An exception must not pass through Rust.
  struct Call {
    const RecordVisitor& visit;
    std::exception_ptr failure;
  } call{visit, nullptr};
  const auto forward = [](void* context, std::size_t line, HoneSlice record) {
    auto& [visit, failure] = *static_cast<Call*>(context);
    try {
      return visit(static_cast<std::int64_t>(line),
                   std::string_view(reinterpret_cast<const char*>(record.data), record.size));
    } catch (...) {
      failure = std::current_exception();
      return false;
    }
  };

  const HoneSource source{slice(path.native()), slice(encoding), skips_spaces, framing, separator};
  Reply reply(name);
  const bool read = hone_read(&source, forward, &call, reply.out());
  if (call.failure) std::rethrow_exception(call.failure);
  reply.check(read);
}

std::optional<std::int64_t> find_undecoded(std::int64_t line, std::string_view record) {
  const std::size_t at = record.find('\xff');
  if (at == std::string_view::npos) return std::nullopt;
  return line + std::ranges::count(record.substr(0, at), '\n');
}

void refuse_undecoded(const std::string& encoding) {
  refuse("its bytes are not {} text; set encoding to the file's, such as cp1252 or utf-16le",
         encoding);
}

std::string read_text(const fs::path& file) {
  std::string text;
  for_each_whole_line(file, [&](std::int64_t, std::string_view line) {
    text += line;
    return true;
  });
  return text;
}

void for_each_line(const fs::path& file, const RecordVisitor& visit) {
  for_each_whole_line(file, [&](std::int64_t number, std::string_view line) {
    const std::size_t last = line.find_last_not_of(" \t\n");
    return last == std::string_view::npos || visit(number, line.substr(0, last + 1));
  });
}

}  // namespace hone::data
