#include "arch/layers/vision.h"

#include <cmath>
#include <numeric>

namespace hone::arch {
namespace {

// The rows or columns of features at each edge of a canvas that show only padding.
std::int64_t padding_of(std::int64_t features, double covered) {
  return (features - static_cast<std::int64_t>(std::round(covered * 1e7) / 1e7)) / 2;
}

}  // namespace

// The one that keeps the most pixels, and of those the smallest.
ImageSize Vision::canvas_for(ImageSize image) const {
  const auto height = static_cast<double>(image.height);
  const auto width = static_cast<double>(image.width);
  return *std::ranges::min_element(canvases, {}, [&](ImageSize canvas) {
    const double scale = std::min(canvas.width / width, canvas.height / height);
    const double kept =
        std::min(std::trunc(width * scale) * std::trunc(height * scale), width * height);
    return std::pair(-kept, canvas.height * canvas.width);
  });
}

std::int64_t Vision::tiles_of(ImageSize image) const {
  if (canvases.empty()) return 1;
  const ImageSize canvas = canvas_for(image);
  return 1 + (canvas.height / tile_size) * (canvas.width / tile_size);
}

std::vector<std::int32_t> Vision::token_rows(ImageSize image) const {
  std::vector<std::int32_t> rows(features_a_tile());
  std::iota(rows.begin(), rows.end(), 0);
  if (canvases.empty()) return rows;

  const ImageSize canvas = canvas_for(image);
  const std::int64_t side = patches_a_side();
  const std::int64_t across = canvas.width / tile_size;
  const ImageSize grid{canvas.height / tile_size * side, across * side};
  const bool is_wider = image.width * grid.height > grid.width * image.height;
  const double scale = is_wider ? static_cast<double>(grid.width) / image.width
                                : static_cast<double>(grid.height) / image.height;
  const std::int64_t top = is_wider ? padding_of(grid.height, image.height * scale) : 0;
  const std::int64_t left = is_wider ? 0 : padding_of(grid.width, image.width * scale);
  for (std::int64_t y = top; y < grid.height - top; ++y) {
    for (std::int64_t x = left; x < grid.width - left; ++x) {
      const std::int64_t tile = 1 + y / side * across + x / side;
      rows.push_back(static_cast<std::int32_t>((tile * side + y % side) * side + x % side));
    }
    rows.push_back(kNewline);
  }
  return rows;
}

}  // namespace hone::arch
