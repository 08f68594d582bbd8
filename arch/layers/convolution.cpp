#include "arch/layers/convolution.h"

namespace hone::arch {

void list_modules(const Convolution& layer, const ModuleLister& list) {
  list.add(layer.depthwise);
  list.add(layer.norm);
  list_modules(layer.mlp, list);
}

LayerMemory memory_of(const Convolution& layer, const StackLoad& load, const TrainingMode& mode) {
  LayerMemory memory = memory_of(layer.mlp, load, mode);
  memory.kept += load.tokens * mode.norm_bytes(layer.norm);
  return memory;
}

LayerProducts products_of(const Convolution& layer, std::int64_t tokens,
                          std::int64_t source_tokens) {
  return {layer.depthwise.size() * tokens +
          products_of(layer.mlp, tokens, source_tokens).with_weights};
}

}  // namespace hone::arch
