#pragma once

#include <span>

#include "worker/kernels/sampling.h"
#include "worker/ops/autograd.h"

namespace hone::ops {

using kernels::SamplingRule;

// A token for each row of fp32 logits, by that row's rule, as int32 where the logits lie. It is -1
// for a row that has a NaN, or no finite peak.
Tensor sample(const KernelPlan& plan, const Tensor& logits, std::span<const SamplingRule> rules);

}  // namespace hone::ops
