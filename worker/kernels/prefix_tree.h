// The kernel for sequences that share prefixes, under the rules of kernels.h.
#pragma once

#include "worker/kernels/kernels.h"

namespace hone::kernels {

// From a row for each token of each whole sequence to the sum for each distinct token. The tables
// are those of ops::PrefixTree.
struct SumOverPaths {
  Element element;
  std::int64_t tokens;
  int width;
  const std::int32_t* path_bounds;
  const std::int32_t* owners;
  const std::int32_t* readers;
  const std::int32_t* own_places;
  const void* along_paths;
  void* sums;
};

void launch(const SumOverPaths& args, Stream stream);

}  // namespace hone::kernels
