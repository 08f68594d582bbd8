#pragma once

#include <map>
#include <memory>
#include <vector>

#include "arch/layers/rope.h"
#include "arch/layers/vision.h"
#include "worker/model/layers/cache.h"
#include "worker/ops/linear.h"

namespace hone::models {

using at::Tensor;

struct Linear;

// An adapter that is not attached to the model, so that several can share a pass through it.
using GuestTerms = std::map<const Linear*, std::vector<ops::LowRank>>;
struct GuestUse {
  // Null for the model as it is.
  const GuestTerms* terms;
  // Its tokens, as int64; undefined for all.
  Tensor rows;

  // Null if it has none for that module.
  const std::vector<ops::LowRank>* terms_for(const Linear& linear) const {
    return terms && terms->contains(&linear) ? &terms->at(&linear) : nullptr;
  }
};

// An image, by its tiles or by what frozen towers have already made of them. Each list has an item
// for each tower, or is empty.
struct ImageInput {
  // The same for the same image.
  std::int32_t number;
  arch::ImageLayout layout;
  // [tiles, height, width, 3], normalised and in the compute dtype. Only the first of a batch's
  // equal images needs them, or features.
  ops::Tensors tiles;
  ops::Tensors features;
  // If set, it is given the features that the towers make.
  std::function<void(const ops::Tensors&)> keep;
};

// The input of one forward pass: the tokens of several sequences in one flat row, with no padding.
// Its tensors are int32 on the device, with a value for each token unless a comment says otherwise.
struct Batch {
  Tensor ids;
  // Within the token's own sequence.
  Tensor positions;
  // [axes, tokens], for a RoPE that has those. Undefined if each is `positions`.
  Tensor axis_positions;
  ops::Sequences sequences;
  // The tokens whose hidden states are wanted.
  Tensor output_rows;
  // Seeds of dropout; undefined outside training.
  Tensor token_keys;
  // How many sequences have the token; undefined if none is shared.
  Tensor repeats;
  // 1 in the second text of a pair; undefined for a model without types.
  Tensor token_types;
  // An adapter's terms and rows are left out. It is for passes without gradients.
  bool without_adapter = false;

  // Between them they have every token, unless there are none. Likewise without gradients.
  std::vector<GuestUse> guests;
  // Null unless it generates.
  const CachedPass* cached = nullptr;

  // Whether the experts' routers are to add up their load, for the loss that balances it.
  bool sums_router_load = false;

  // What an encoder reads; null if the cache has it all. Through `across`, or else through the
  // cache, the tokens see their sources.
  std::shared_ptr<const Batch> source;
  ops::Sequences across;

  // Their tokens, one image after another, are these rows, which are int64.
  std::vector<ImageInput> images;
  Tensor image_rows;
  // If those see each other: each image as the queries of a sequence that ends with it, and the
  // rows of those sequences' keys, in the batch or else in the cache.
  ops::Sequences image_sequences;
  Tensor image_key_rows;
  // In a tower that has them, its windows.
  ops::Sequences windows;
  // In an aggregator, whose tokens are cells: [cells, keys] in fp32, added to the scores.
  Tensor cell_mask;

  // Filled in by the model.
  ops::KernelPlan plan;
  std::map<const arch::Rope*, ops::Angles> angles;
};

}  // namespace hone::models
