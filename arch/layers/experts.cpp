#include "arch/layers/experts.h"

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
  const double picks = load.tokens * layer.router.top_k * mode.plan.element_size();
  LayerMemory memory{picks * (layer.gate_up.outputs + layer.down.outputs),
                     picks * (layer.gate_up.outputs + layer.down.outputs)};
  if (layer.shared) memory.kept += memory_of(layer.shared->mlp, load, mode).kept;
  return memory;
}

LayerProducts products_of(const Experts& layer, std::int64_t tokens,
                          std::int64_t /*source_tokens*/) {
  const double picked =
      layer.router.top_k * (layer.gate_up.size_of_one() + layer.down.size_of_one());
  const double shared = layer.shared ? products_of(layer.shared->mlp, tokens, 0).with_weights : 0;
  return {(layer.router.logits.size() + picked) * tokens + shared};
}

}  // namespace hone::arch
