// The weight files of a task's model.
#pragma once

#include "arch/stored_weights.h"
#include "common/tasks/task.h"

namespace hone::data {

// Maps them, with those of any new tower and any vocabulary that the adapter brings. Refuses files
// that do not fit the description.
arch::StoredWeights open_weights(const Task& task, const arch::Architecture& model,
                                 const std::optional<arch::LoraConfig>& lora);

// The same check, and that of the adapter and the checkpoint. It passes over a model whose weights
// are not on this disk.
void check_weights(const Task& task, const arch::Architecture& model,
                   const std::optional<arch::LoraConfig>& lora);

// Whether the job's adapter has a term for each layer of a tower that its config names.
bool has_terms_for_towers(const Task& task, const arch::Architecture& model,
                          const arch::LoraConfig& lora);

}  // namespace hone::data
