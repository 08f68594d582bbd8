#include "data/lines.h"

#include <memory>

#include "common/json.h"
#include "data/bridge_call.h"

namespace hone::data {
namespace {

// Every line, with its line feed.
void for_each_raw_line(const std::filesystem::path& file,
                       const std::function<bool(std::string_view)>& visit) {
  Reply opened(file.native());
  const std::unique_ptr<HoneLines, void (*)(HoneLines*)> lines(
      opened.check(hone_lines_open(slice(file.native()), opened.out())), hone_lines_free);
  for (;;) {
    Reply line(file.native());
    line.check(hone_lines_next(lines.get(), line.out()));
    if (line.bytes().empty() || !visit(line.bytes())) return;
  }
}

}  // namespace

std::string read_text(const std::filesystem::path& file) {
  std::string text;
  for_each_raw_line(file, [&](std::string_view line) {
    text += line;
    return true;
  });
  return checked_utf8(text, file.native());
}

void for_each_line(const std::filesystem::path& file,
                   const std::function<bool(std::int64_t, std::string_view)>& visit) {
  std::int64_t number = 0;
  for_each_raw_line(file, [&](std::string_view line) {
    ++number;
    const std::size_t last = line.find_last_not_of(" \t\r\n");
    return last == std::string_view::npos || visit(number, line.substr(0, last + 1));
  });
}

}  // namespace hone::data
