// The device that a job runs on.
#pragma once

#include <ATen/ATen.h>

#include <vector>

#include "arch/plan/kernel_choice.h"
#include "common/tasks/task.h"
#include "worker/parallel/ranks.h"

namespace hone::train {

struct Device {
  at::Device id;
  // What the job may plan with.
  std::int64_t memory_bytes;
  // Such as `cpu` or `NVIDIA H100 80GB HBM3`.
  std::string name;
  arch::Abilities abilities;
};

// Makes the device this thread's, with the settings of the libraries that a job of this spec runs
// under, in place of any earlier job's. Past `memory_bytes` an allocation fails.
void configure_device(at::Device device, const v1::JobSpec& spec, std::int64_t memory_bytes);
// The same for a task, whose dtype the device must have. Never takes another device than the
// task's.
Device configure_device(const Task& task);
// What every rank then plans by: the least free memory among them, the kernels that all have, and
// the first one's name and timings. Call it once the ranks have met, which takes memory.
Device agree_on(Device device, const parallel::Ranks& ranks);

// The devices other than the CPU that this build can use.
internal::Devices list_accelerators();

}  // namespace hone::train
