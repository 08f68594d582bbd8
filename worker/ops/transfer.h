// Copies between the host and a device that the host does not wait for.
#pragma once

#include <span>

#include "worker/ops/autograd.h"

namespace hone::ops {

// Uninitialised memory on the host, pinned unless `device` is the host too.
Tensor host_buffer(at::IntArrayRef shape, at::ScalarType dtype, at::Device device);

// The arrays as tensors on the device, by one copy.
Tensors send_together(const std::vector<std::span<const std::int32_t>>& arrays, at::Device device);

// A tensor on its way to the host.
class HostCopy {
 public:
  explicit HostCopy(const Tensor& tensor)
      : HostCopy(tensor, host_buffer(tensor.sizes(), tensor.scalar_type(), tensor.device())) {}
  // Into a `host_buffer`.
  HostCopy(const Tensor& tensor, Tensor destination);

  // Waits for this copy, and not for the work that was queued after it.
  const Tensor& wait() const;

 private:
  Tensor copy_;
  c10::Event arrived_;
};

}  // namespace hone::ops
