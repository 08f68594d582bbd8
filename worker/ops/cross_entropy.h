#pragma once

#include "worker/ops/autograd.h"

namespace hone::ops {

// Each is fp32 and contiguous, and may be undefined.
struct RowExtras {
  // [rows]: further factors of the rows' gradients.
  Tensor scales;
  // [rows, 3]. It gets the entropy, the mean logit, and 1 if no logit is above the label's.
  Tensor figures;
};

// The fp32 loss of each row of logits, against int32 labels. If the fp32 scalar `scale` is defined,
// the logits are overwritten with the gradient of scale * the losses' sum. Outside autograd.
// Their rows may have a stride, as those of an aligned head do. With a `soft_cap`, the loss is
// that of soft_cap * tanh(logits / soft_cap), and the gradient is still that of the logits given.
Tensor cross_entropy_(const KernelPlan& plan, const Tensor& logits, const Tensor& labels,
                      double smoothing, const Tensor& scale, double soft_cap = 0,
                      const RowExtras& extras = {});

}  // namespace hone::ops
