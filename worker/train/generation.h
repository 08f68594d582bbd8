#pragma once

#include <ATen/ATen.h>

#include "worker/train/job_model.h"

namespace hone::train {

// Chooses a token from one row of logits on the host. `draw` is uniform in [0, 1), and unused at
// temperature 0.
std::int32_t choose_token(const at::Tensor& logits, const v1::Generation& settings, double draw);

// Runs a GENERATE job, and reports each answer as an event.
void run_generation(const Task& task, Reporter& reporter, KeptWeights& kept);

}  // namespace hone::train
