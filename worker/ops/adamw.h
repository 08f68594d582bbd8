// The optimizer's two passes over flat fp32 buffers.
#pragma once

#include "worker/ops/codebook.h"

namespace hone::ops {

// In elements. It keeps every weight on a boundary that suits the matrix units.
inline constexpr std::int64_t kAlignment = 128;

// Over all the buffers, whose lengths are multiples of that. It is a scalar of `sum_dtype`, and is
// summed in short runs: a running fp32 sum of this many values is visibly wrong.
Tensor sum_of_squares(const KernelPlan& plan, const Tensors& buffers);

struct AdamWSettings {
  double beta1;
  double beta2;
  double epsilon;
  double weight_decay;
};

// fp32 scalars on the device, so that the host need not wait for them.
struct UpdateScalars {
  Tensor rate;
  // Of the gradient: the loss scale and clipping in one.
  Tensor divisor;
  // Of this update, from 1.
  Tensor number;
  // 1 to leave the weights and moments as they are.
  Tensor skip;
};

// Trained values. They are contiguous.
struct Trained {
  Tensor master;
  // The copy in the compute dtype, which is `master` itself for fp32.
  Tensor working;
  Tensor gradient;

  // Of their values in a row.
  Trained slice(std::int64_t begin, std::int64_t end) const;
};

// One update. It clears the gradient, also when it is skipped.
void adamw_(const KernelPlan& plan, const Trained& trained, const Tensor& mean,
            const Tensor& mean_square, const AdamWSettings& settings, const UpdateScalars& scalars);
// The same with bitsandbytes' moments: the mean in the signed dynamic code, and the other in the
// unsigned.
void adamw_8bit_(const KernelPlan& plan, const Trained& trained, const Coded& mean,
                 const Coded& mean_square, const AdamWSettings& settings,
                 const UpdateScalars& scalars);

}  // namespace hone::ops
