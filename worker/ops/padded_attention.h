// Attention from its definition, for what the fused kernels lack: a bias, dropout that follows a
// token wherever it lies, and keys that are scattered over a cache. Sequences of like lengths are
// padded to one shape, and each such group takes one batch of products. It is also the plain
// twin for a soft cap and for sinks, which ATen's own attention lacks.
#pragma once

#include "worker/ops/attention.h"

namespace hone::ops {

Tensor padded_attention(const KernelPlan& plan, const Qkv& qkv, const Sequences& sequences,
                        const AttentionOptions& options, const Tensor& token_keys);

}  // namespace hone::ops
