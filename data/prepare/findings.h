// What a check of a job finds, as `hone check --json` prints it.
#pragma once

#include <functional>

#include "common/base/json.h"
#include "common/tasks/task.h"

namespace hone::data {

inline constexpr const char* kFindingsFile = "findings.json";

// Of a task whose preparation is in its output folder. Unless that `is_whole`, and the task has its
// summary, they are only about the rows.
Json findings_of(const Task& task, const v1::Check& asked, bool is_whole);

// For a CHECK job: runs its preparation, and leaves only the findings of that. A refusal of rows
// that were read is among them.
v1::Summary leave_findings(Task task, const std::function<v1::Summary()>& prepare);

}  // namespace hone::data
