#pragma once

#include "worker/ops/autograd.h"

namespace hone::ops {

// The fp32 loss of each row of logits, against int32 labels. If the fp32 scalar `scale` is defined,
// the logits are overwritten with the gradient of scale * the losses' sum. Outside autograd.
// Their rows may have a stride, as those of an aligned head do. With a `soft_cap`, the loss is
// that of soft_cap * tanh(logits / soft_cap), and the gradient is still that of the logits given.
Tensor cross_entropy_(const KernelPlan& plan, const Tensor& logits, const Tensor& labels,
                      double smoothing, const Tensor& scale, double soft_cap = 0);

}  // namespace hone::ops
