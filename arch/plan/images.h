// The memory and the arithmetic of the stacks that read images.
#pragma once

#include "arch/architecture.h"

namespace hone::arch {

// The most that a frozen tower on a CPU reads together.
inline constexpr std::int64_t kTilesAtOnce = 5;

// The images of a pass.
struct ImageCounts {
  // As ImageLayout::nominal_tiles counts them: of all, and of the largest.
  double tiles = 0;
  double most_tiles = 0;
  // That an aggregator has a query for.
  double cells = 0;

  void add(const ImageLayout& image);
};

struct ImageLoad : ImageCounts {
  bool has_backward = false;
  bool trains_towers = false;
  bool recomputes = false;
};

// Of all of them together, in one pass.
LayerMemory memory_of_images(const Architecture& model, const TrainingMode& mode,
                             const ImageLoad& load);

// The multiplications in a forward pass of one image. A frozen tower is left out, as its features
// may come from a cache.
double products_of_image(const Architecture& model, const ImageLayout& image, bool trains_towers);

}  // namespace hone::arch
