#include "arch/layers/vision.h"

#include <algorithm>
#include <cmath>

namespace hone::arch {

ImageSize margins_of(ImageSize image, std::int64_t side) {
  const auto [shorter, longer] = std::minmax(image.height, image.width);
  const auto covered = static_cast<std::int64_t>(shorter * (static_cast<double>(side) / longer));
  // The thinnest image keeps the middle of the grid.
  const std::int64_t margin = std::min((side - covered) / 2, (side - 1) / 2);
  return image.width > image.height ? ImageSize{margin, 0} : ImageSize{0, margin};
}

std::optional<std::int64_t> side_of(std::int64_t area) {
  const std::int64_t side = std::llround(std::sqrt(std::max<std::int64_t>(area, 0)));
  return side > 0 && side * side == area ? std::optional(side) : std::nullopt;
}

}  // namespace hone::arch
