#pragma once

#include "common/tasks/task.h"

namespace hone::exports {

// Runs an EXPORT job, on the host and with one tensor in memory at a time.
void run_export(const Task& task, Reporter& reporter);

}  // namespace hone::exports
