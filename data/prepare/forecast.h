// The memory that a prepared job will take.
#pragma once

#include "arch/plan/planner.h"
#include "common/tasks/task.h"

namespace hone::data {

struct Forecast {
  arch::Layout layout;
  arch::MemoryUse peak;
  std::int64_t least_device_bytes;
  int zero_stage;
};

// Plans the job for a device, and follows its own passes to the largest. The task has its summary,
// and its tokens are in `prepared`.
Forecast forecast(const Task& task, const fs::path& prepared, const v1::Device& device);

// What a prepared job's log and `hone check` both say of how it will train.
std::vector<std::string> notes_on(const Task& task);

}  // namespace hone::data
