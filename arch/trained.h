// Which of a model's weights a job trains, and how fast. Each spec here has been resolved.
#pragma once

#include <set>

#include "arch/lora_config.h"

namespace hone::arch {

// Whether a job without an adapter trains the stacks of that role.
bool is_trained_whole(const v1::JobSpec& spec, Role role);

// Whether the module's own weights are trained, as opposed to an adapter beside them.
bool is_trained(const Module& module, const v1::JobSpec& spec,
                const std::optional<LoraConfig>& lora);

// How the job holds a part of a module's weight.
enum class Storage { kDense, kInt8, kNf4, kMxfp4 };
Storage storage_of(const Architecture& model, const Module& module, const Module::Part& part,
                   const v1::JobSpec& spec, const std::optional<LoraConfig>& lora);

// The weight of the loss that balances the experts; 0 if the job has none.
double balancing_weight(const Architecture& model, const v1::JobSpec& spec);

// The roles in which the job trains anything, an adapter included.
std::set<Role> trained_roles(const Architecture& model, const v1::JobSpec& spec,
                             const std::optional<LoraConfig>& lora);

// The role's learning rate, as a multiple of `learning_rate`.
double relative_rate(const v1::JobSpec& spec, Role role);

// Whether the model with its adapter turned off stays the model as the job found it.
bool keeps_base_intact(const v1::JobSpec& spec, const std::optional<LoraConfig>& lora);

}  // namespace hone::arch
