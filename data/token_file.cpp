#include "data/token_file.h"

#include <algorithm>
#include <array>

#include "common/error.h"

namespace hone::data {
namespace {

constexpr std::string_view kMagic = "HONETOK1";

}  // namespace

std::int64_t count_learnt(std::span<const std::int32_t> labels) {
  if (labels.empty()) return 0;
  return std::ssize(labels) - 1 - std::ranges::count(labels.subspan(1), kNoLabel);
}

TokenWriter::TokenWriter(const fs::path& path) : file_(File::for_writing(path)), buffer_(kMagic) {
  file_.truncate();
}

void TokenWriter::add(std::int64_t line, const Example& example) {
  const std::array header = {static_cast<std::int32_t>(line),
                             static_cast<std::int32_t>(example.ids.size())};
  buffer_ += bytes_of(std::span<const std::int32_t>(header));
  buffer_ += bytes_of(std::span(example.ids));
  buffer_ += bytes_of(std::span(example.labels));
  if (buffer_.size() > 1 << 20) flush();
}

void TokenWriter::flush() { file_.append(std::exchange(buffer_, {})); }

TokenFile::TokenFile(const fs::path& path) : file_(path) {
  std::string_view bytes = file_.bytes();
  if (!bytes.starts_with(kMagic)) fail(Code::kDataLoss, "{} is not a token file", path.string());
  bytes.remove_prefix(kMagic.size());
  std::span values(reinterpret_cast<const std::int32_t*>(bytes.data()), bytes.size() / 4);
  while (!values.empty()) {
    if (values.size() < 2 || values[1] < 0 || values[1] > std::ssize(values) / 2 - 1) {
      fail(Code::kDataLoss, "{} is cut short", path.string());
    }
    const std::size_t length = values[1];
    examples_.push_back({values[0], values.subspan(2, length), values.subspan(2 + length, length)});
    values = values.subspan(2 + 2 * length);
  }
}

}  // namespace hone::data
