// What generation keeps of earlier tokens, and how a pass adds to it.
#pragma once

#include <map>

#include "worker/ops/delta_net.h"
#include "worker/ops/paged_attention.h"

namespace hone::models {

using at::Tensor;

class Layer;

// Each layer makes and enlarges its own entry.
struct Cache {
  // Each is [rows, kv_heads, head_dim].
  struct Entry {
    Tensor keys;
    Tensor values;
  };

  std::map<const Layer*, Entry> entries;
  // A recurrent layer has no keys, but a state for each sequence of the last pass.
  std::map<const Layer*, ops::RecurrentState> states;
};

// Its tensors are int64 on the device.
struct CachedPass {
  // Of the decoder's own tokens, or of their sources.
  struct Pages {
    ops::PagedSequences sequences;
    // The rows that each entry is to have.
    std::int64_t capacity = 0;
    // Where each new token goes.
    Tensor rows;
    // Rows to copy first, for sequences that go on within a page that others have too. Undefined
    // if there are none.
    Tensor copied;
    Tensor copies;

    // Adds the pass's keys and values to the entry.
    void store(Cache::Entry& entry, const Cache::Entry& added) const;
  };

  Cache& cache;
  Pages own;
  Pages sources;
  // For each sequence, the one of the last pass that it continues. Undefined if those are the first
  // ones, in order. The `fresh` continue none, whatever is said here.
  Tensor parents;
  Tensor fresh;
  // Of each sequence with the tokens that it has yet to read, which decides its rotary frequencies.
  std::vector<std::int64_t> whole_lengths;

  // A recurrent layer's state for each of the pass's sequences.
  ops::RecurrentState& state_of(const Layer& layer) const;
};

}  // namespace hone::models
