// The memory that tensors take on a device. A CPU's are counted and limited as a GPU's are.
#pragma once

#include <ATen/ATen.h>

#include "common/json.h"
#include "worker/ops/off_device.h"

namespace hone::train {

using ops::OffDevice;

// Past it, an allocation throws c10::OutOfMemoryError.
void limit_memory(at::Device device, std::int64_t bytes);

std::int64_t held_memory_bytes(at::Device device);
std::int64_t peak_memory_bytes(at::Device device);
void forget_peak_memory(at::Device device);
// Gives the memory that no tensor holds back to the device and the system.
void release_free_memory(at::Device device);

// Trainer's `train_mem_*` figures, from its making until it is read. Those for the CPU are of the
// whole process.
class MemoryMetrics {
 public:
  explicit MemoryMetrics(at::Device device);
  Json read() const;

 private:
  at::Device device_;
  std::int64_t host_before_;
  std::int64_t device_before_ = 0;
};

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
