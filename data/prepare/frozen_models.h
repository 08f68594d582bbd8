// The models that a job holds beside the one that it trains. Each is loaded as that one is, from a
// task of its own that trains nothing.
#pragma once

#include "arch/lora_config.h"
#include "common/tasks/task.h"

namespace hone::data {

// Among a task's inputs, where the base of that key's adapter is.
inline std::string base_key(const std::string& key) { return key + " base"; }

// Each gives nothing if the job needs no such model.
std::optional<Task> teacher_task(const Task& task);
std::optional<Task> reward_model_task(const Task& task);
// GRPO's, unless turning the adapter off gives it.
std::optional<Task> reference_task(const Task& task, const std::optional<arch::LoraConfig>& lora);

// Refuses those that do not suit the trained model, and adds their memory to the summary.
void check_frozen_models(const Task& task, const arch::Architecture& model,
                         const std::optional<arch::LoraConfig>& lora, v1::Summary& summary);

}  // namespace hone::data
