#pragma once

#include "worker/kernels/attention.h"
#include "worker/kernels/host.h"

namespace hone::kernels::host {

struct TreeAttention : Attention {
  // If the sequences share prefixes, as ops::PrefixTree has them: the row of each of their keys.
  // Otherwise null.
  const std::int32_t* path_rows;
};

struct AttentionForward : TreeAttention {
  void* out;
};

struct AttentionBackward : TreeAttention {
  Heads d_out;
  void* d_q;
  // [keys, heads, head_dim] each: the heads that share a key are still to be summed.
  float* d_k;
  float* d_v;
  // [heads, sequences], likewise.
  float* d_sinks;
};

// An item is a head of a sequence; there are `heads * sequences`. Of sequences that share
// prefixes, the first one's item stands for all.
void run(const AttentionForward& args, Items items);
void run(const AttentionBackward& args, Items items);

}  // namespace hone::kernels::host
