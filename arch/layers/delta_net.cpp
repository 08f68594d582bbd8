#include "arch/layers/delta_net.h"

namespace hone::arch {

void list_modules(const DeltaNet& layer, const ModuleLister& list) {
  list.add(layer.input);
  Module& convolution = list.add(layer.convolution);
  convolution.kind = Module::Kind::kConvolution;
  convolution.shape = {layer.convolution.outputs(), 1, layer.convolution.inputs};
  list.add(layer.a_log);
  list.add(layer.dt_bias);
  list.add(layer.norm);
  list.add(layer.output);
}

LayerMemory memory_of(const DeltaNet& layer, const StackLoad& load, const TrainingMode& mode) {
  const double projected = load.tokens * mode.plan.element_size() * layer.input.outputs();
  return {projected, projected};
}

LayerProducts products_of(const DeltaNet& layer, std::int64_t tokens,
                          std::int64_t /*source_tokens*/) {
  // A token's key reads the state and writes it, and its query reads it.
  return {(layer.input.size() + layer.output.size()) * tokens,
          3.0 * tokens * layer.value_heads * layer.key_dim * layer.value_dim};
}

}  // namespace hone::arch
