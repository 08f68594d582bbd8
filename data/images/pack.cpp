#include "data/images/pack.h"

#include <cstring>

#include "common/base/error.h"
#include "common/base/text.h"

namespace hone::data {
namespace {

constexpr std::int64_t kValue = sizeof(std::int64_t);

}  // namespace

std::int32_t ImagePackWriter::add(const PackedImage& image, const std::string& sha256) {
  const auto [entry, is_new] = numbers_.emplace(sha256, numbers_.size());
  if (!is_new) return entry->second;
  if (!file_) file_.emplace(File::for_writing(path_)).truncate();
  file_->append(image.bytes);
  table_.insert(table_.end(), {std::ssize(image.bytes), image.size.height, image.size.width});
  return entry->second;
}

void ImagePackWriter::finish() {
  table_.push_back(std::ssize(numbers_));
  if (file_) file_->append(bytes_of(std::span(table_)));
}

ImagePack::ImagePack(const fs::path& path) {
  if (!fs::exists(path)) return;
  std::string_view bytes = file_.emplace(path).bytes();
  const auto require = [&](std::int64_t size) {
    if (size < 0 || size > std::ssize(bytes))
      fail(Code::kDataLoss, "{} is cut short", path.string());
  };
  const auto take_last = [&](std::int64_t count) {
    require(count * kValue);
    std::vector<std::int64_t> values(count);
    bytes.remove_suffix(count * kValue);
    std::memcpy(values.data(), bytes.end(), count * kValue);
    return values;
  };
  const std::vector<std::int64_t> table = take_last(3 * take_last(1).front());
  for (std::size_t at = 0; at < table.size(); at += 3) {
    require(table[at]);
    images_.push_back({bytes.substr(0, table[at]), {table[at + 1], table[at + 2]}});
    bytes.remove_prefix(table[at]);
  }
}

}  // namespace hone::data
