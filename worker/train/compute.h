// The device that a job runs on.
#pragma once

#include <ATen/ATen.h>

#include <vector>

#include "common/task.h"
#include "worker/parallel/ranks.h"

namespace hone::train {

struct Compute {
  at::Device device;
  // The type that products run in.
  at::ScalarType dtype;
  std::int64_t memory_bytes;
  // The blocks' products are in FP8, and the rest in `dtype`.
  bool fp8;
  // Such as `cpu` or `NVIDIA H100 80GB HBM3`.
  std::string name;

  // As the key `dtype` has it.
  std::string dtype_name() const;
};

// Chooses the dtype and applies the job's settings to the process, in place of any earlier job's.
// Never takes another device than the task's.
Compute configure_compute(const Task& task);

// What every rank then plans by: the least memory among them, and the first one's name. Refuses
// devices that would not do the same arithmetic.
Compute agree_on(Compute compute, const parallel::Ranks& ranks);

// The devices other than the CPU that this build can use.
std::vector<v1::Device> list_accelerators();

}  // namespace hone::train
