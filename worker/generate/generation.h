#pragma once

#include "worker/engine/loaded_model.h"

namespace hone::train {

// Runs a GENERATE job. The answers to prompts are events, and those to a file's rows are its
// result.
void run_generation(const Task& task, Reporter& reporter, KeptWeights& kept);

}  // namespace hone::train
