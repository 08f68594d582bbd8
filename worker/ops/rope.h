#pragma once

#include "worker/ops/autograd.h"

namespace hone::ops {

// Each is [tokens, heads, head_dim], with its own number of heads.
struct Qkv {
  Tensor q;
  Tensor k;
  Tensor v;
};

// Each token's turn, as fp32 [tokens, pairs]. With fewer pairs than half a head, the end of each
// head does not turn. Undefined for a layer without RoPE.
struct Angles {
  Tensor cos;
  Tensor sin;
};

struct HeadLayout {
  std::int64_t heads;
  std::int64_t kv_heads;
  std::int64_t head_dim;
  // The RMSNorm of each query and key head; both or neither.
  const Weight* q_norm = nullptr;
  const Weight* k_norm = nullptr;
  double epsilon = 0;
};

// Splits the fused projection [q | k | v] into heads, then normalises and turns q and k.
Qkv split_and_rotate(const KernelPlan& plan, const Tensor& qkv, const HeadLayout& layout,
                     const Angles& angles);

}  // namespace hone::ops
