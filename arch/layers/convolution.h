// ConvNeXt's layers. worker/model/layers/convolution.cpp runs them.
#pragma once

#include "arch/layers/mlp.h"

namespace hone::arch {

// mlp(norm(depthwise(x))), on the square map of each tile.
struct Convolution {
  Linear depthwise;
  Norm norm;
  Mlp mlp;
};

// Halves the sides of that map.
struct Downsampling {
  Norm norm;
  Linear convolution;
};

void list_modules(const Convolution& layer, const ModuleLister& list);
LayerMemory memory_of(const Convolution& layer, const StackLoad& load, const TrainingMode& mode);
LayerProducts products_of(const Convolution& layer, std::int64_t tokens,
                          std::int64_t source_tokens);

}  // namespace hone::arch
