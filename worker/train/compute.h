// The device that a job runs on.
#pragma once

#include <ATen/ATen.h>

#include <vector>

#include "common/task.h"

namespace hone::train {

struct Compute {
  at::Device device;
  // The type that products run in.
  at::ScalarType dtype;
  std::int64_t memory_bytes;
};

// Chooses the dtype and applies the job's settings to the process. Never takes another device than
// the task's.
Compute configure_compute(const Task& task);

// The devices other than the CPU that this build can use.
std::vector<v1::Device> list_accelerators();

std::int64_t peak_memory_bytes(at::Device device);
// As the key `dtype` has it: fp32, bf16 or fp16.
std::string short_name(at::ScalarType dtype);

// A tensor on its way to the host. Making one does not wait for the device.
class HostCopy {
 public:
  explicit HostCopy(const at::Tensor& tensor);
  const at::Tensor& wait() const;

 private:
  at::Tensor copy_;
  c10::Event arrived_;
};

}  // namespace hone::train
