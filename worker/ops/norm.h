#pragma once

#include "worker/ops/autograd.h"

namespace hone::ops {

struct Normed {
  Tensor out;
  // What was normalised: the residual stream from here on.
  Tensor sum;
};

// RMSNorm, or if it centres its input LayerNorm, which may have a bias. The weights must outlive
// the backward pass.
struct Norm {
  const Weight* weight = nullptr;
  const Weight* bias = nullptr;
  double epsilon = 0;
  // Added to the weight, in fp32. Gemma's is 1.
  double offset = 0;
  bool centres = bias != nullptr;
};

// Adds `residual`, which may be undefined, to x and normalises the sum with fp32 statistics.
Normed add_and_norm(const KernelPlan& plan, const Tensor& x, const Tensor& residual,
                    const Norm& norm);

// The twin of the norm alone, over the last dimension. The result is fp32.
Tensor plain_rms_norm(const Tensor& x, const Weight& weight, double epsilon, double offset = 0);
// The same without a weight.
Tensor plain_rms_norm(const Tensor& x, double epsilon);

}  // namespace hone::ops
