// The memory that a prepared job will take.
#pragma once

#include "common/task.h"
#include "shapes/planner.h"

namespace hone::data {

struct Forecast {
  shapes::Layout layout;
  shapes::MemoryUse peak;
  std::int64_t least_device_bytes;
  int zero_stage;
};

// Plans the job for a device, and follows its own passes to the largest. The task has its summary,
// and its tokens are in `prepared`.
Forecast forecast(const Task& task, const fs::path& prepared, const v1::Device& device);

}  // namespace hone::data
