// DoRA: each row of W + scale * B A is given a learnt length.
#pragma once

#include "worker/ops/linear.h"

namespace hone::ops {

// From `y`, which `linear` has made of the same arguments, to the result with those lengths. Every
// low-rank term has magnitudes. As in PEFT, no gradient flows through the rows' own lengths, and
// under dropout only the product with the dropped input is rescaled.
Tensor with_magnitudes(const KernelPlan& plan, const Tensor& y, const Tensor& x,
                       const Projection& projection, const Tensor& token_keys);

}  // namespace hone::ops
