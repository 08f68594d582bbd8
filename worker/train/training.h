#pragma once

#include "common/task.h"

namespace hone::train {

// Runs a TRAIN job, and leaves its result in the task's output folder.
void run_training(const Task& task, Reporter& reporter);

}  // namespace hone::train
