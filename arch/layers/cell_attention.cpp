#include "arch/layers/cell_attention.h"

namespace hone::arch {

std::int64_t CellAttention::keys() const {
  std::int64_t count = 0;
  for (const Map& map : maps) count += map.features;
  return count;
}

void list_modules(const CellAttention& layer, const ModuleLister& list) {
  const auto add = [&](const CellAttention::Projection& projection) {
    list.add(projection.norm);
    list.add(projection.linear);
  };
  list.add(layer.context);
  list.add(layer.input);
  add(layer.query);
  for (const CellAttention::Map& map : layer.maps) {
    if (map.positions) list.add(*map.positions);
    add(map.key);
    add(map.value);
  }
  list.add(layer.output);
  list.add(layer.norm);
  list_modules(layer.mlp, list);
}

LayerMemory memory_of(const CellAttention& layer, const StackLoad& load, const TrainingMode& mode) {
  const double element = mode.plan.element_size();
  const double state = element * layer.norm.width;
  const double normed = mode.norm_bytes(layer.norm);
  // A key and its value, and what their two norms keep and give.
  const double per_key = 4 * state + normed;
  return {load.tokens *
              (layer.keys() * per_key + element * layer.input.inputs + 6 * state + 2 * normed),
          load.tokens * layer.keys() * 3 * state};
}

LayerProducts products_of(const CellAttention& layer, std::int64_t tokens,
                          std::int64_t source_tokens) {
  const double square = layer.output.size();
  return {(layer.input.size() + (3 + 2.0 * layer.keys()) * square) * tokens +
              products_of(layer.mlp, tokens, source_tokens).with_weights,
          2.0 * tokens * layer.keys() * layer.norm.width};
}

}  // namespace hone::arch
