#pragma once

#include "worker/ops/autograd.h"

namespace hone::ops {

struct Normed {
  Tensor out;
  // What was normalised: the residual stream from here on.
  Tensor sum;
};

// Both add `residual`, which may be undefined, to x and normalise the sum with fp32 statistics.
Normed add_rms_norm(const Tensor& x, const Tensor& residual, const Weight& weight, double epsilon);
Normed add_layer_norm(const Tensor& x, const Tensor& residual, const Weight& weight,
                      const Weight& bias, double epsilon);

// The twin of the norm alone, over the last dimension. The result is fp32.
Tensor plain_rms_norm(const Tensor& x, const Weight& weight, double epsilon);

}  // namespace hone::ops
