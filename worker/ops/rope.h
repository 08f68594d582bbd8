#pragma once

#include "worker/ops/autograd.h"

namespace hone::ops {

// Each is [tokens, heads, head_dim], with its own number of heads.
struct Qkv {
  Tensor q;
  Tensor k;
  Tensor v;
  // [tokens, heads * head_dim], if the layout has one.
  Tensor gate;
};

// Each token's turn, as fp32 [tokens, pairs]. With fewer pairs than half a head, the end of each
// head does not turn. Undefined for a layer without RoPE.
struct Angles {
  Tensor cos;
  Tensor sin;
};

struct HeadLayout {
  std::int64_t heads;
  // 0 for a projection of queries alone, whose k and v are then undefined.
  std::int64_t kv_heads;
  std::int64_t head_dim;
  // The RMSNorm of each query and key head. With keys, there are both or neither.
  const Weight* q_norm = nullptr;
  const Weight* k_norm = nullptr;
  double epsilon = 0;
  // As Norm::offset.
  double norm_offset = 0;
  // Each value head has an RMSNorm without weights. The queries then have a norm too.
  bool norms_values = false;
  // The projection has no values: they are the keys, before their norm and their turn.
  bool values_are_keys = false;
  // Each query head is followed by as many values of a gate, which are passed on as they are.
  bool has_gate = false;
};

// Of the fused projection.
std::int64_t projection_width(const HeadLayout& layout);

// Turns each half of each head as a head of its own, by its half of the angles.
Tensor rotate_halves(const Tensor& heads, const Angles& angles);

// Splits the fused projection [q | k | v] into heads, then normalises and turns q and k.
Qkv split_and_rotate(const KernelPlan& plan, const Tensor& qkv, const HeadLayout& layout,
                     const Angles& angles);

}  // namespace hone::ops
