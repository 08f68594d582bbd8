// The memory that tensors take on a device. A CPU's are counted and limited as a GPU's are.
#pragma once

#include <ATen/ATen.h>

#include "common/base/json.h"
#include "worker/ops/off_device.h"
#include "worker/ops/transfer.h"

namespace hone::train {

using ops::HostCopy;
using ops::OffDevice;

// Past it, an allocation throws c10::OutOfMemoryError.
void limit_memory(at::Device device, std::int64_t bytes);

// What this process could hold on an accelerator, now that its libraries and any other programs
// have taken their shares.
std::int64_t available_memory_bytes(at::Device device);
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

}  // namespace hone::train
