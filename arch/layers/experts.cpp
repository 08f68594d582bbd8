#include "arch/layers/experts.h"

#include <algorithm>

namespace hone::arch {
namespace {

void list_router(const Router& router, const ModuleLister& list) {
  Module& logits = list.add(router.logits);
  if (!router.is_linear_layer) logits.kind = Module::Kind::kRouter;
  if (router.norm_weight) list.add(*router.norm_weight);
  if (router.expert_scales) list.add(*router.expert_scales);
}

void list_shared(const SharedExpert& shared, const ModuleLister& list) {
  if (shared.before) list.add(*shared.before);
  list_modules(shared.mlp, list);
  if (shared.after) list.add(*shared.after);
  if (shared.gate) list.add(*shared.gate);
}

// For each token: what the router, the norms and the shared expert's gate keep.
double bytes_around(const Experts& layer, const TrainingMode& mode) {
  const double state = static_cast<double>(mode.plan.element_size()) * layer.gate_up.inputs;
  double bytes = kFloatBytes * (layer.count() + 6 * layer.router.top_k);
  // The norms of the input share it.
  if (layer.before) bytes += mode.norm_bytes(*layer.before);
  if (layer.after) bytes += mode.norm_bytes(*layer.after);
  if (layer.shared && layer.shared->after) bytes += mode.norm_bytes(*layer.shared->after);
  if (layer.shared && layer.shared->gate) bytes += state;
  // Otherwise the experts read the router's input, which is counted with its weight.
  const bool has_own_input = layer.before || !mode.trains_weights;
  const bool keeps_input = mode.plan.is_cpu || mode.trains_weights || mode.gate_up_rank > 0;
  return bytes + (has_own_input && keeps_input ? state : 0);
}

// A CPU takes one expert at a time, and keeps only the rows before the gate.
LayerMemory memory_in_turn(const Experts& layer, const StackLoad& load, const TrainingMode& mode) {
  const double picks = load.tokens * layer.router.top_k;
  const double width = layer.gate_up.inputs;
  const double kept = layer.gate_up.outputs + mode.gate_up_rank + mode.down_rank;
  const double busiest =
      std::min<double>({load.tokens, 2 * picks / layer.count(), kRowsInExpertsTurn});
  return {picks * mode.plan.element_size() * kept,
          kFloatBytes * busiest * (3 * width + 2 * layer.gate_up.outputs)};
}

// All experts at once, on a row for each pick.
LayerMemory memory_in_groups(const Experts& layer, const StackLoad& load,
                             const TrainingMode& mode) {
  const double picks = load.tokens * layer.router.top_k;
  const double element = mode.plan.element_size();
  const double inner = layer.down.inputs;
  const double outer = layer.down.outputs;
  const double gate = inner * (mode.plan.has(Kernel::kSwiglu) ? 2 * element : 3 * kFloatBytes);
  const double gated = mode.trains_weights || mode.down_rank > 0 ? inner : 0;
  return {picks * (gate + element * (gated + outer + mode.gate_up_rank + mode.down_rank)),
          picks * element * std::max({outer, inner, 3 * inner - gated - outer})};
}

}  // namespace

void list_modules(const Experts& layer, const ModuleLister& list) {
  list_router(layer.router, list);
  if (layer.before) list.add(*layer.before);
  list.add(layer.gate_up);
  if (layer.gate_up_bias) list.add(*layer.gate_up_bias);
  list.add(layer.down);
  if (layer.down_bias) list.add(*layer.down_bias);
  if (layer.after) list.add(*layer.after);
  if (layer.shared) list_shared(*layer.shared, list);
}

LayerMemory memory_of(const Experts& layer, const StackLoad& load, const TrainingMode& mode) {
  const bool takes_turns = mode.plan.is_cpu && mode.plan.has(Kernel::kGroupedProducts);
  LayerMemory memory =
      takes_turns ? memory_in_turn(layer, load, mode) : memory_in_groups(layer, load, mode);
  memory.kept += load.tokens * bytes_around(layer, mode);
  // The layer's input and output, and the gradient of the residual stream.
  memory.temporary += load.tokens * 3 * mode.plan.element_size() * layer.gate_up.inputs;
  // LoRA's B with the experts first, and its gradient.
  memory.temporary +=
      (mode.plan.element_size() + kFloatBytes) * layer.count() *
      (mode.gate_up_rank * layer.gate_up.outputs + mode.down_rank * layer.down.outputs);
  if (!layer.shared) return memory;
  const LayerMemory shared = memory_of(layer.shared->mlp, load, mode);
  return {memory.kept + shared.kept, std::max(memory.temporary - shared.kept, shared.temporary)};
}

LayerProducts products_of(const Experts& layer, std::int64_t tokens,
                          std::int64_t /*source_tokens*/) {
  const double picked =
      layer.router.top_k * (layer.gate_up.size_of_one() + layer.down.size_of_one());
  const double shared = layer.shared ? products_of(layer.shared->mlp, tokens, 0).with_weights : 0;
  return {(layer.router.logits.size() + picked) * tokens + shared};
}

}  // namespace hone::arch
