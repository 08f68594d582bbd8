#pragma once

#include "arch/lora_config.h"
#include "common/tasks/task.h"
#include "data/prepare/report.h"

namespace hone::data {

// Refuses, or warns of, the keys of a job that do not suit its model.
void check_keys_against_model(const v1::JobSpec& spec, const arch::Architecture& model,
                              Reporter& reporter);

// Warns of what a job's adapter makes of its tower and its projector.
void check_image_parts(const v1::JobSpec& spec, const arch::Architecture& model,
                       const std::optional<arch::LoraConfig>& lora, Reporter& reporter);

// Refuses a model that the job's method, or its kind, cannot use.
void check_method(const v1::Job& job, const arch::Architecture& model);
// Refuses a `metric_for_best_model` that the rows do not give.
void check_best_metric(const v1::JobSpec& spec, const DataReport& report, Problems& problems);
// Warns, as TRL does, if KTO's good and bad answers weigh very differently in all.
void check_balance(const v1::JobSpec& spec, const DataReport::Part& rows, Reporter& reporter);
// For a job that runs towers.
void check_cutting_of_images(const v1::JobSpec& spec);

}  // namespace hone::data
