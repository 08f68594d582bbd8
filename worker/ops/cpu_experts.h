// mix_experts on a CPU, where the host may know the picks. It takes an expert at a time from its
// tokens' rows to their sums, so nothing but the weights leaves the cache. The backward pass keeps
// only gate_up's output and LoRA's narrow rows.
#pragma once

#include "worker/ops/experts.h"

namespace hone::ops {

Tensor mix_experts_in_turn(const KernelPlan& plan, const Tensor& x, const Tensor& weights,
                           const SortedPicks& sorted, const Experts& experts);

}  // namespace hone::ops
