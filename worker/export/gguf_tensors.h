#pragma once

#include "worker/export/gguf_file.h"
#include "worker/export/merged_weights.h"

namespace hone::exports {

// From a tensor as transformers has it to one as llama.cpp has it. It must not write to its input.
using Layout = std::function<at::Tensor(const at::Tensor&)>;

struct GgufTensor {
  std::string name;
  std::vector<std::int64_t> shape;
  std::optional<std::int64_t> block;
  bool needs_full_precision;
  const MergedWeights::Entry* entry;
  Layout layout;
};

// The weights of a model that has GGUF rules, under llama.cpp's names. They point into `weights`.
std::vector<GgufTensor> list_tensors(const MergedWeights& weights);

}  // namespace hone::exports
