#pragma once

#include <map>
#include <memory>
#include <vector>

#include "arch/layers/rope.h"
#include "arch/layers/vision.h"
#include "worker/ops/attention.h"
#include "worker/ops/delta_net.h"

namespace hone::models {

using at::Tensor;

class Layer;

// The keys and values of earlier tokens. Each attention layer has its own entry, which it makes and
// enlarges as it needs.
struct KeyValueCache {
  // Each is [rows, kv_heads, head_dim].
  struct Entry {
    Tensor keys;
    Tensor values;
  };

  // How many rows the next pass needs of self-attention's entries.
  std::int64_t rows = 0;
  // Cross-attention's hold the sources, from the first pass on.
  std::map<const Layer*, Entry> entries;
  // A recurrent layer has no keys, but a state for each sequence of the last pass.
  std::map<const Layer*, ops::RecurrentState> states;
};

// An image, by its tiles or by what a frozen tower has already made of them.
struct ImageInput {
  arch::ImageSize size;
  // [tiles, side, side, 3], normalised and in the compute dtype.
  Tensor tiles;
  Tensor features;
  // If set, it is given the features that the tower makes.
  std::function<void(const Tensor&)> keep;
};

// The input of one forward pass: the tokens of several sequences in one flat row, with no padding.
// Its tensors are int32 on the device, with a value for each token unless a comment says otherwise.
struct Batch {
  Tensor ids;
  // Within the token's own sequence.
  Tensor positions;
  ops::Sequences sequences;
  // The tokens whose hidden states are wanted.
  Tensor output_rows;
  // Seeds of dropout; undefined outside training.
  Tensor token_keys;
  // How many sequences have the token; undefined if none is shared.
  Tensor repeats;
  // 1 in the second text of a pair; undefined for a model without types.
  Tensor token_types;
  // LoRA's terms are left out. It is for passes without gradients.
  bool without_adapter = false;

  // With a cache, each token's keys and values go to its row of it, given as int64.
  KeyValueCache* cache = nullptr;
  Tensor cache_rows;
  // For each sequence, the one of the cache's last pass that it continues. Undefined if those are
  // the first ones, in order.
  Tensor parents;

  // Whether the experts' routers are to add up their load, for the loss that balances it.
  bool sums_router_load = false;

  // What an encoder reads; null once the cache has it. Through `across`, the tokens see their
  // sources.
  std::shared_ptr<const Batch> source;
  ops::Sequences across;

  // Their tokens, one image after another, are these rows.
  std::vector<ImageInput> images;
  Tensor image_rows;

  // Filled in by the model.
  ops::KernelPlan plan;
  std::map<const arch::Rope*, ops::Angles> angles;
};

}  // namespace hone::models
