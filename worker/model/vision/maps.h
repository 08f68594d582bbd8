// Operations on maps of features, which are [tiles, height, width, channels].
#pragma once

#include "worker/model/layers/batch.h"

namespace hone::models {

enum class Interpolation { kBilinear, kBilinearByCorners, kBicubic };

// As torch's interpolate, in fp32. It is two products, whose backward pass is the same on every
// run.
Tensor resized(const Tensor& maps, arch::ImageSize size, Interpolation interpolation);

// [cells, side × side, channels], row by row of cells.
Tensor by_cell(const Tensor& maps, std::int64_t side);

}  // namespace hone::models
