// The feed-forward layer. worker/model/layers/mlp.cpp runs it.
#pragma once

#include "arch/layers/cost.h"

namespace hone::arch {

struct Mlp {
  // In a gated MLP it gives [gate | up], twice as much as `down` takes, as two parts or as one.
  Linear up;
  Linear down;
  Activation activation = Activation::kSilu;
  // After the activation.
  Dropout dropout;
  // If set, `up` gives only the gate, and this one of its stack's LayerInputs stands for the rest.
  std::optional<std::size_t> layer_input;

  bool is_gated() const { return layer_input || up.outputs() == 2 * down.inputs; }
};

void list_modules(const Mlp& layer, const ModuleLister& list);
LayerMemory memory_of(const Mlp& layer, const StackLoad& load, const TrainingMode& mode);
LayerProducts products_of(const Mlp& layer, std::int64_t tokens, std::int64_t source_tokens);

}  // namespace hone::arch
