#include "data/examples/token_file.h"

#include <algorithm>
#include <array>

#include "common/base/error.h"

namespace hone::data {
namespace {

constexpr std::string_view kMagic = "HONETOK1";

}  // namespace

std::int64_t Example::source_size() const {
  const auto start = std::ranges::find(labels, kTargetStart);
  return start == labels.end() ? 0 : start - labels.begin();
}

Example Example::target() const {
  const std::int64_t source = source_size();
  return {place, ids.subspan(source), labels.subspan(source)};
}

std::int64_t Example::decoder_size() const {
  const std::int64_t source = source_size();
  return source > 0 ? size() - source - 1 : size();
}

std::vector<std::int32_t> without_images(std::span<const std::int32_t> ids,
                                         std::int32_t image_token) {
  std::vector plain(ids.begin(), ids.end());
  std::ranges::replace_if(plain, is_image_id, image_token);
  return plain;
}

std::int64_t count_learnt(std::span<const std::int32_t> labels) {
  if (labels.empty()) return 0;
  return std::ranges::count_if(labels.subspan(1), [](std::int32_t label) { return label >= 0; });
}

std::vector<Example> unpack(Examples examples) {
  std::vector<Example> unpacked;
  for (Example rest : examples) {
    while (!rest.ids.empty()) {
      const std::size_t length =
          std::find(rest.labels.begin() + 1, rest.labels.end(), kNewSequence) - rest.labels.begin();
      unpacked.push_back(
          {rest.place, rest.ids.first(length), rest.labels.first(length), unpacked.size()});
      rest = {rest.place, rest.ids.subspan(length), rest.labels.subspan(length)};
    }
  }
  return unpacked;
}

TokenWriter::TokenWriter(const fs::path& path) : file_(File::for_writing(path)), buffer_(kMagic) {
  file_.truncate();
}

void TokenWriter::add(std::int64_t place, const TokenizedRow& example) {
  const std::array header = {static_cast<std::int32_t>(place),
                             static_cast<std::int32_t>(example.ids.size())};
  buffer_ += bytes_of(std::span<const std::int32_t>(header));
  buffer_ += bytes_of(std::span(example.ids));
  buffer_ += bytes_of(std::span(example.labels));
  if (buffer_.size() > 1 << 20) flush();
}

void TokenWriter::flush() {
  hash_.add(buffer_);
  file_.append(buffer_);
  buffer_.clear();
}

std::string TokenWriter::finish() {
  flush();
  return hash_.finish();
}

TokenFile::TokenFile(const fs::path& path, std::size_t most_examples) : file_(path) {
  std::string_view bytes = file_.bytes();
  if (!bytes.starts_with(kMagic)) fail(Code::kDataLoss, "{} is not a token file", path.string());
  bytes.remove_prefix(kMagic.size());
  std::span values(reinterpret_cast<const std::int32_t*>(bytes.data()), bytes.size() / 4);
  while (!values.empty() && examples_.size() < most_examples) {
    if (values.size() < 2 || values[1] < 0 || values[1] > std::ssize(values) / 2 - 1) {
      fail(Code::kDataLoss, "{} is cut short", path.string());
    }
    const std::size_t length = values[1];
    examples_.push_back({values[0], values.subspan(2, length), values.subspan(2 + length, length)});
    values = values.subspan(2 + 2 * length);
  }
}

}  // namespace hone::data
