// Products in which each group of rows has a matrix of its own. kernels.h has the kernels' rules.
#pragma once

#include "worker/kernels/kernels.h"

namespace hone::kernels {

// Of any width. Each row is filled up with finite values to whole packs.
struct GroupedRows {
  const void* values;
  int stride;
  int width;
};

struct Groups {
  Element element;
  int groups;
  // [groups + 1], running totals of their rows from 0.
  const std::int32_t* bounds;
};

// out = scale * (the sum of x * the group's matrix over the terms) + the group's bias
struct GroupedProduct : Groups {
  // One with an x of no width is left out.
  struct Term {
    GroupedRows x;
    // [groups, x's width, width], or if they are transposed [groups, width, x's width]. Only the
    // last must be whole packs.
    const void* matrices;
    bool transposed;
  };

  int rows;
  int width;
  Term first;
  Term second;
  float scale;
  const void* bias;  // [groups, width] in whole packs; may be null.
  // Its rows are filled up with zeros to whole packs.
  void* out;
  bool adds;  // To `out`, in place of writing over it.
};

// sums[group] += aᵀ b over the group's rows. b's width is whole packs.
struct GroupedGradient : Groups {
  GroupedRows a;
  GroupedRows b;
  float* sums;  // [groups, a's width, b's width]
};

#if HONE_CUDA
void launch(const GroupedProduct& args, Stream stream);
void launch(const GroupedGradient& args, Stream stream);
#endif

}  // namespace hone::kernels
