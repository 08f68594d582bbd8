#pragma once

#include "worker/kernels/host.h"

namespace hone::kernels::host {

// Attention within each sequence of a flat batch. A GPU has its libraries' instead.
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
  // A query sees this many keys, its own among them; 0 for all.
  std::int64_t window;
  // [sequences + 1], running totals from 0.
  const std::int32_t* query_bounds;
  const std::int32_t* key_bounds;
  Heads q;
  Heads k;
  Heads v;
};

struct AttentionForward : Attention {
  void* out;
};

struct AttentionBackward : Attention {
  Heads d_out;
  void* d_q;
  // [keys, heads, head_dim] each: the heads that share a key are still to be summed.
  float* d_k;
  float* d_v;
  // [heads, sequences], likewise.
  float* d_sinks;
};

// An item is a head of a sequence; there are `heads * sequences`.
void run(const AttentionForward& args, Items items);
void run(const AttentionBackward& args, Items items);

}  // namespace hone::kernels::host
