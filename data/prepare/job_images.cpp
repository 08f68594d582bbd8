#include "data/prepare/job_images.h"

#include "data/prepare/report.h"

namespace hone::data {

JobImages::JobImages(const fs::path& prepared, const std::optional<arch::Vision>& vision)
    : pack_(vision ? images_path(prepared) : fs::path()),
      processor_(std::async(std::launch::deferred, [prepared, vision] {
        return ImageProcessor(read_image_settings(text_files_path(prepared)), vision.value());
      })) {}

PackedImage JobImages::at(std::int32_t number) const {
  if (number < pack_.size()) return pack_.at(number);
  const auto& [bytes, size] = brought_.at(number);
  return {bytes, size};
}

std::vector<ImageSpan> JobImages::spans_in(std::span<const std::int32_t> ids) const {
  std::vector<ImageSpan> spans;
  std::int64_t left = 0;
  for (std::int64_t place = 0; place < std::ssize(ids) && !is_empty(); ++place) {
    if (!is_image_id(ids[place])) continue;
    if (left == 0) {
      const std::int32_t number = image_of(ids[place]);
      left = spans.emplace_back(number, place, place, processor().layout_of(at(number).size))
                 .layout.tokens;
    }
    spans.back().end = place + 1;
    --left;
  }
  return spans;
}

std::vector<Tiles> JobImages::tiles_of(std::int32_t number) const {
  return processor().tiles_of(decode_image(at(number).bytes));
}

std::int32_t JobImages::add(std::string bytes, ImageSize size) {
  std::int32_t number = pack_.size();
  while (brought_.contains(number)) ++number;
  brought_[number] = std::pair(std::move(bytes), size);
  return number;
}

}  // namespace hone::data
