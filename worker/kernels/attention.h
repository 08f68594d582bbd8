// The arguments of Hone's own attention kernels, under the rules of kernels.h.
#pragma once

#include "worker/kernels/kernels.h"

namespace hone::kernels {

// Attention within each sequence of a flat batch.
struct Attention {
  // [tokens, its heads, head_dim], with `stride` between tokens.
  struct Heads {
    const void* values;
    std::int64_t stride;
  };

  Element element;
  int sequences;
  int heads;
  int kv_heads;
  int head_dim;
  float scale;
  // Unless it is 0, scaled scores become soft_cap * tanh(score / soft_cap).
  float soft_cap;
  // [heads], or null: one more score in every softmax, with no value.
  const float* sinks;
  // A sequence's queries are then the last of its keys.
  bool causal;
  // A query sees this many keys, its own among them, and without a causal mask as many again on
  // its other side; 0 for all.
  int window;
  // [sequences + 1], running totals from 0.
  const std::int32_t* query_bounds;
  const std::int32_t* key_bounds;
  // Of any one sequence.
  int most_queries;
  int most_keys;
  Heads q;
  Heads k;
  Heads v;
};

struct TiledAttentionForward : Attention {
  void* out;
  // [queries, heads]. The sink is among its terms.
  float* log_sum_exp;
};

struct TiledAttentionBackward : TiledAttentionForward {
  Heads d_out;
  // [queries, heads]. It gets the dot product of each head of `out` with its gradient.
  float* out_dots;
  void* d_q;
  void* d_k;
  void* d_v;
};

void launch(const TiledAttentionForward& args, Stream stream);
void launch(const TiledAttentionBackward& args, Stream stream);

}  // namespace hone::kernels
