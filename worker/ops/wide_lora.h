// LoRA inside the frozen weight's own products. The weight is stored with a margin of R rows and
// columns:
//
//   | W  sB |     y  = [x  | x Aᵀ  ] [W | sB]ᵀ
//   | A   0 |     dx = [dy | dy sB] [W ; A]
//
// Neither y nor dx is then read and written a second time. The kernels leave room after each row of
// x and dy (`new_rows`), and a matrix without any is copied.
#pragma once

#include "worker/ops/linear.h"

namespace hone::ops {

// For a projection whose frozen weight has a margin, and which has one term without dropout.
Recording wide_lora(const KernelPlan& plan, const Tensor& x, const Projection& projection);

}  // namespace hone::ops
