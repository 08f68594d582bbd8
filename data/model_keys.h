#pragma once

#include "common/task.h"
#include "shapes/model_config.h"

namespace hone::data {

// Refuses, or warns of, the keys of a job that do not suit its model.
void check_keys_against_model(const v1::JobSpec& spec, const shapes::ModelConfig& model,
                              Reporter& reporter);

}  // namespace hone::data
