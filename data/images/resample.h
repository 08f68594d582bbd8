// Scaling that gives Pillow's very bytes, which no C library does: its two passes each round to 8
// bits, with weights of 22.
#pragma once

#include "data/images/decode.h"

namespace hone::data {

// The numbers are those of a processor's `resample`.
enum class Filter { kLanczos = 1, kBilinear = 2, kBicubic = 3 };

// The middle `kept` of the image as it would be at the size `scaled`.
Image resample(const Image& image, ImageSize scaled, ImageSize kept, Filter filter);
inline Image resample(const Image& image, ImageSize size, Filter filter) {
  return resample(image, size, size, filter);
}

}  // namespace hone::data
