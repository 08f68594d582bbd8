// What a checkpoint pins of a job's rows and keys, which a preparation can check as well as a
// trainer.
#pragma once

#include "arch/lora_config.h"
#include "common/formats/checkpoint_folder.h"
#include "common/tasks/task.h"

namespace hone::data {

// The state before the first step, without the pins that need the weights. `prepared` is the folder
// that the preparation writes, and the task's summary has the steps.
ResumeState pin_inputs(const Task& task, const fs::path& prepared, const arch::Architecture& model,
                       const std::optional<arch::LoraConfig>& lora);

// Refuses a checkpoint whose pins differ from those of `ours`. Returns a warning if its rows are
// the same and their tokens are not, as after a correction to Hone.
std::optional<std::string> check_pins(const Task& task, const fs::path& prepared,
                                      const ResumeState& ours, const ResumeState& saved);

}  // namespace hone::data
