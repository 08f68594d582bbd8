#pragma once

#include "worker/kernels/host.h"

namespace hone::kernels::host {

// to = fromᵀ, or with `adds`, to += fromᵀ. The sizes may be any.
struct Transpose {
  static constexpr int kSide = 64;

  Element element;
  std::int64_t rows;  // Of `from`.
  std::int64_t columns;
  const void* from;
  void* to;
  bool adds;
};

// An item is a square of kSide. Those at the edges may be smaller.
void run(const Transpose& args, Items items);

}  // namespace hone::kernels::host
