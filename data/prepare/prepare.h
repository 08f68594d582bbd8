// A job's preparation: everything that can be checked and computed without a device.
#pragma once

#include <stop_token>
#include <string>

#include "common/tasks/task.h"
#include "data/prepare/report.h"

namespace hone::data {

// The name under which a GENERATE job's prompts are stored, as data files are under their keys.
inline constexpr const char* kPrompts = "prompts";

// Brings a data file that is `on_demand` to its path.
using Fetch = std::function<void(const Task::DataFile&)>;

// Checks the model's description and every row, and fills the task's output folder. It does not
// read weights. The report is written even if the rows are then refused.
v1::Summary prepare(Task task, Reporter& reporter, const Fetch& fetch);

}  // namespace hone::data
