// JPEG, PNG and WebP, with the pixels that transformers' load_image gives.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "arch/layers/vision.h"

namespace hone::data {

using arch::ImageSize;

struct Image {
  // Black. Refuses more pixels than the limit.
  explicit Image(ImageSize extent);

  std::uint8_t* at(std::int64_t y, std::int64_t x = 0) { return &rgb[3 * (y * size.width + x)]; }
  const std::uint8_t* at(std::int64_t y, std::int64_t x = 0) const {
    return &rgb[3 * (y * size.width + x)];
  }

  ImageSize size;
  std::vector<std::uint8_t> rgb;
};

// The first bytes of a file are enough.
inline constexpr std::size_t kImageSignatureBytes = 12;
bool is_image(std::string_view bytes);

// Upright by its EXIF data, without its transparency, and of an animation the first frame. Refuses
// a file that is cut short or damaged.
Image decode_image(std::string_view bytes);

}  // namespace hone::data
