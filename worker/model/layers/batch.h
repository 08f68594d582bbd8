#pragma once

#include <memory>
#include <vector>

#include "arch/layers/vision.h"
#include "worker/ops/attention.h"

namespace hone::models {

using at::Tensor;

// The keys and values of earlier tokens, for each block, as [rows, kv_heads, head_dim].
struct KeyValueCache {
  std::vector<Tensor> keys;
  std::vector<Tensor> values;
  // The same of the sources, which the first pass fills in.
  std::vector<Tensor> source_keys;
  std::vector<Tensor> source_values;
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

  // With a cache, each token's keys and values go to its row of it, given as int64.
  KeyValueCache* cache = nullptr;
  Tensor cache_rows;

  // What an encoder reads; null once the cache has it. Through `across`, the tokens see their
  // sources.
  std::shared_ptr<const Batch> source;
  ops::Sequences across;

  // Their tokens, one image after another, are these rows.
  std::vector<ImageInput> images;
  Tensor image_rows;

  // Filled in by the model.
  ops::KernelPlan plan;
  ops::Angles angles;
};

}  // namespace hone::models
