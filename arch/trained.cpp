#include "arch/trained.h"

#include "arch/modules.h"
#include "common/spec/adapters.h"
#include "common/spec/data_parts.h"
#include "common/spec/methods.h"

namespace hone::arch {

bool is_trained_whole(const v1::JobSpec& spec, Role role) {
  if (!spec::trains(spec)) return false;
  if (role == Role::kTower) return !spec.freeze_vision_tower();
  return !is_text(role) || !spec.freeze_language_model();
}

bool is_trained(const Module& module, const v1::JobSpec& spec,
                const std::optional<LoraConfig>& lora) {
  if (module.is_constant || module.is_unused) return false;
  return lora ? lora->saves(module) : is_trained_whole(spec, module.role);
}

Storage storage_of(const Architecture& model, const Module& module, const Module::Part& part,
                   const v1::JobSpec& spec, const std::optional<LoraConfig>& lora) {
  const bool is_stack = module.kind == Module::Kind::kExperts;
  if ((!is_stack && module.kind != Module::Kind::kLinear) || is_trained(module, spec, lora))
    return Storage::kDense;
  if (is_stack && model.has_mxfp4_experts) return Storage::kMxfp4;
  // bitsandbytes leaves stacks of experts as they are, but they are most of such a model.
  const bool is_asked_for =
      (spec::quantises(spec) && is_text(module.role) && !module.in_score_head) ||
      (model.stored_in_4_bits && !is_stack);
  if (!is_asked_for || !model.quantises(part.path)) return Storage::kDense;
  return spec.load_in_8bit() ? Storage::kInt8 : Storage::kNf4;
}

double balancing_weight(const Architecture& model, const v1::JobSpec& spec) {
  if (!model.router_aux_loss_coef || spec::method_of(spec) == spec::Method::kDistill) return 0;
  return spec.has_router_aux_loss_coef() ? spec.router_aux_loss_coef()
                                         : *model.router_aux_loss_coef;
}

bool keeps_base_intact(const v1::JobSpec& spec, const std::optional<LoraConfig>& lora) {
  return lora && !spec.has_adapter_name_or_path() && lora->modules_to_save.empty();
}

std::set<Role> trained_roles(const Architecture& model, const v1::JobSpec& spec,
                             const std::optional<LoraConfig>& lora) {
  std::set<Role> roles;
  for (const Module& module : modules_of(model)) {
    if (is_trained(module, spec, lora) ||
        (lora && (lora->adapts(module) || lora->tokens_of(module))))
      roles.insert(module.role);
  }
  return roles;
}

double relative_rate(const v1::JobSpec& spec, Role role) {
  if (role == Role::kTower && spec.has_vision_tower_lr())
    return spec.vision_tower_lr() / spec.learning_rate();
  if (role == Role::kProjector && spec.has_mm_projector_lr())
    return spec.mm_projector_lr() / spec.learning_rate();
  if (role == Role::kAggregator && spec.has_mm_vision_sampler_lr())
    return spec.mm_vision_sampler_lr() / spec.learning_rate();
  return 1;
}

}  // namespace hone::arch
