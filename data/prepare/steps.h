#pragma once

#include "common/tasks/task.h"

namespace hone::data {

// Fills in how many examples a job's steps take, and how many steps there are. A checkpoint of
// another number of ranks decides the first.
void plan_steps(const Task& task, std::int64_t examples, Reporter& reporter, v1::Summary& summary);

}  // namespace hone::data
