#pragma once

#include "worker/engine/loaded_model.h"

namespace hone::train {

// Runs a TRAIN job, and leaves its result in the task's output folder.
void run_training(const Task& task, Reporter& reporter, KeptWeights& kept);

}  // namespace hone::train
