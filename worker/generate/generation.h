#pragma once

#include "worker/engine/loaded_model.h"

namespace hone::train {

// Runs a GENERATE job, and reports each answer as an event.
void run_generation(const Task& task, Reporter& reporter, KeptWeights& kept);

}  // namespace hone::train
