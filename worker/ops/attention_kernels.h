// Attention by Hone's own kernels, which take a whole ragged batch in one call. They have all of
// the options but dropout and a bias, and a sequence may have more keys than queries.
#pragma once

#include "worker/ops/attention.h"

namespace hone::ops {

// It keeps q, k and v for the backward pass.
Tensor cpu_attention(const Qkv& qkv, const Sequences& sequences, const AttentionOptions& options);
// On a GPU. It also keeps its output, and a float for each head of each query.
Tensor tiled_attention(const KernelPlan& plan, const Qkv& qkv, const Sequences& sequences,
                       const AttentionOptions& options);

// Adds to the gradient of trained sinks. Both tensors are fp32 [queries, heads]: the log-sum-exp of
// the scores and the sink, and the dot product of each head's output with its gradient.
void add_sinks_gradient(const Weight& sinks, const Tensor& log_sum_exp, const Tensor& out_dots);

}  // namespace hone::ops
