// A mixture of experts: each token picks a few, the picks are sorted by expert, and all experts run
// as grouped products. The host never learns who picked what.
#pragma once

#include "worker/ops/gate.h"
#include "worker/ops/grouped_product.h"
#include "worker/ops/routing.h"

namespace hone::ops {

// A matrix for each expert, one above another. Its weights must outlive the backward pass.
struct StackedProjection {
  // [experts * outputs, inputs]
  const Weight* weight = nullptr;
  // Unless it is null or empty, its one entry stands for the weight.
  const PackedMatrix* packed = nullptr;
  // [1, experts * outputs]; may be null.
  const Weight* bias = nullptr;
  // LoRA's A, [experts * rank, inputs], and B, [outputs, rank * experts] with the expert last, as
  // PEFT lays them out. Both may be null.
  const Weight* down = nullptr;
  const Weight* up = nullptr;
  double scale = 0;

  // The weight or what stands for it, as [experts, outputs, inputs].
  Stack matrices(std::int64_t experts) const {
    if (packed && !packed->empty()) return {.packed = &packed->front()};
    return {weight->value.unflatten(0, {experts, -1})};
  }
  bool trains() const {
    return is_trained(weight) || is_trained(bias) || is_trained(down) || is_trained(up);
  }
};

struct Experts {
  std::int64_t count;
  StackedProjection gate_up;
  StackedProjection down;
  Gate gate;
};

// For each row of x, the sum over its picks of weight * down(gated(gate_up(row))).
Tensor mix_experts(const KernelPlan& plan, const Tensor& x, const Routes& routes,
                   const Experts& experts);

}  // namespace hone::ops
