#pragma once

#include "arch/lora_config.h"
#include "common/tasks/task.h"

namespace hone::data {

// Refuses, or warns of, the keys of a job that do not suit its model.
void check_keys_against_model(const v1::JobSpec& spec, const arch::Architecture& model,
                              Reporter& reporter);

// Warns of what a job's adapter makes of its tower and its projector.
void check_image_parts(const v1::JobSpec& spec, const arch::Architecture& model,
                       const std::optional<arch::LoraConfig>& lora, Reporter& reporter);

}  // namespace hone::data
