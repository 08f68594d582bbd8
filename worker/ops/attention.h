#pragma once

#include <memory>
#include <vector>

#include "worker/ops/dropout.h"
#include "worker/ops/rope.h"

namespace hone::ops {

struct Padding;

// Where the sequences of a flat batch lie. Under a causal mask, a sequence's queries are the last
// of its keys.
struct Sequences {
  // The queries of the sequences follow each other without gaps.
  std::vector<std::int64_t> query_lengths;
  std::vector<std::int64_t> key_lengths;
  // Their running totals from 0, as int32 on the device.
  Tensor query_bounds;
  Tensor key_bounds;
  // The keys' rows in a cache, sequence after sequence. Empty if they too follow each other.
  std::vector<std::int32_t> key_rows;
  // Made by the first block that pads, for all the others.
  mutable std::shared_ptr<const Padding> padding;
};

// T5's bias on the scores: a learnt value for each head and each range of distances.
struct RelativeBias {
  // [buckets, heads]
  const Weight* table = nullptr;
  // From this distance on, all share a bucket.
  std::int64_t farthest = 0;
};

struct AttentionOptions {
  double scale = 1;
  // A query sees this many keys, its own among them; 0 for all.
  std::int64_t window = 0;
  Dropout dropout;
  bool causal = true;
  RelativeBias bias;
  // Unless it is 0, scaled scores become soft_cap * tanh(score / soft_cap).
  double soft_cap = 0;
  // [1, heads]: for each head, one more score in every softmax, with no value. May be null.
  const Weight* sinks = nullptr;
};

// Attention within each sequence; the result is [queries, heads * head_dim]. `token_keys` are the
// queries'.
Tensor attention(const KernelPlan& plan, const Qkv& qkv, const Sequences& sequences,
                 const AttentionOptions& options, const Tensor& token_keys);

}  // namespace hone::ops
