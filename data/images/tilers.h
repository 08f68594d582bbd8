// The ways in which processors cut an image into tiles, each with the very pixels of transformers'.
#pragma once

#include <memory>

#include "common/base/json.h"
#include "data/images/resample.h"

namespace hone::data {

// [tiles, height, width, 3]
using Tiles = std::vector<std::uint8_t>;

// Safe to share between threads.
class Tiler {
 public:
  virtual ~Tiler() = default;
  // Refuses an image that it cannot take.
  virtual arch::ImageLayout layout_of(ImageSize image) const = 0;
  virtual Tiles tiles_of(const Image& image, const arch::ImageLayout& layout,
                         std::size_t tower) const = 0;
};

// What a processor's class decides, unless its settings do.
struct ProcessorTraits {
  Filter filter;
  // The colour that fills an image out to a square, if it is.
  std::optional<arch::Colour> padding;
  // Whether a `size` is both sides, and nothing is cropped.
  bool stretches;
};

// Refuses settings that do not give the tower's tiles. These are in square_tilers.cpp.
std::unique_ptr<Tiler> one_tile(Fields& settings, const arch::Vision& vision,
                                const ProcessorTraits& traits);
std::unique_ptr<Tiler> canvas_tiles(Fields& settings, const arch::Vision& vision,
                                    const ProcessorTraits& traits);
std::unique_ptr<Tiler> padded_squares(const arch::Vision& vision);
// These are in fitted_tilers.cpp.
std::unique_ptr<Tiler> split_tiles(Fields& settings, const arch::Vision& vision, Filter filter);
std::unique_ptr<Tiler> within_area(Fields& settings, const arch::Vision& vision, Filter filter);
std::unique_ptr<Tiler> within_budget(Fields& settings, const arch::Vision& vision, Filter filter);

// Appends the image's tiles, row by row.
void cut_into_tiles(const Image& image, std::int64_t side, Tiles& tiles);

}  // namespace hone::data
