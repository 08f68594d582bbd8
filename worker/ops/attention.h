#pragma once

#include "worker/ops/dropout.h"
#include "worker/ops/rope.h"
#include "worker/ops/sequences.h"

namespace hone::ops {

// T5's bias on the scores: a learnt value for each head and each range of distances.
struct RelativeBias {
  // [buckets, heads]
  const Weight* table = nullptr;
  // From this distance on, all share a bucket.
  std::int64_t farthest = 0;
};

struct AttentionOptions {
  double scale = 1;
  // A query sees this many keys, its own among them, and without a causal mask as many again on
  // its other side; 0 for all.
  std::int64_t window = 0;
  Dropout dropout;
  bool causal = true;
  RelativeBias bias;
  // Unless it is 0, scaled scores become soft_cap * tanh(score / soft_cap).
  double soft_cap = 0;
  // [1, heads]: for each head, one more score in every softmax, with no value. May be null.
  const Weight* sinks = nullptr;
  // Without a causal mask: a query also sees all later keys, or all keys that are queries too,
  // however far beyond its window.
  enum class Beyond { kNothing, kLater, kQueries };
  Beyond beyond = Beyond::kNothing;
};

// Attention within each sequence; the result is [queries, heads * head_dim]. `token_keys` are the
// queries'.
Tensor attention(const KernelPlan& plan, const Qkv& qkv, const Sequences& sequences,
                 const AttentionOptions& options, const Tensor& token_keys);

}  // namespace hone::ops
