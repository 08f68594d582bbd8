#pragma once

#include <vector>

#include "worker/ops/dropout.h"
#include "worker/ops/rope.h"

namespace hone::ops {

// Where the sequences of a flat batch lie. A sequence's queries are the last of its keys.
struct Sequences {
  // The queries of the sequences follow each other without gaps.
  std::vector<std::int64_t> query_lengths;
  // Their running total from 0, as int32 on the device.
  Tensor query_bounds;

  // Empty if the keys lie as the queries do. With a cache, they do not.
  struct Keys {
    std::int64_t start;
    std::int64_t length;
  };
  std::vector<Keys> keys;
};

struct AttentionOptions {
  double scale = 1;
  // A query sees this many keys, its own among them; 0 for all.
  std::int64_t window = 0;
  Dropout dropout;
};

// Causal attention within each sequence; the result is [tokens, heads * head_dim].
Tensor attention(const Qkv& qkv, const Sequences& sequences, const AttentionOptions& options,
                 const Tensor& token_keys);

}  // namespace hone::ops
