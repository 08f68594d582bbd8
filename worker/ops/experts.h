// A mixture of experts: each token picks a few, the picks are sorted by expert, and all experts run
// as grouped products. The host never learns who picked what.
#pragma once

#include "worker/ops/gate.h"
#include "worker/ops/nf4.h"

namespace hone::ops {

struct Routes {
  // [tokens, top_k], int32: the experts with the largest logits.
  Tensor picks;
  // [tokens, top_k], fp32 and differentiable: their softmax probabilities.
  Tensor weights;
  // [experts], fp32: how many tokens picked each.
  Tensor counts;
  // [experts], fp32 and differentiable: the sum of each one's probability over the tokens.
  // Undefined unless it was asked for.
  Tensor probabilities;
};

struct Routing {
  std::int64_t top_k;
  // A token's weights are scaled to add up to 1.
  bool renormalises;
  bool sums_probabilities;
};

// From [tokens, experts].
Routes route(const KernelPlan& plan, const Tensor& logits, const Routing& routing);

// A matrix for each expert, one above another. It and its weights must outlive the backward pass.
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
