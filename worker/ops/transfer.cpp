#include "worker/ops/transfer.h"

#include <ATen/DeviceAccelerator.h>

namespace hone::ops {

Tensor host_buffer(at::IntArrayRef shape, at::ScalarType dtype, at::Device device) {
  return at::empty(shape, at::TensorOptions(dtype).pinned_memory(!device.is_cpu()));
}

Tensors send_together(const std::vector<std::span<const std::int32_t>>& arrays, at::Device device) {
  std::vector<std::int64_t> sizes;
  std::int64_t total = 0;
  for (const auto& array : arrays) total += sizes.emplace_back(std::ssize(array));
  const Tensor host = host_buffer({total}, at::kInt, device);
  auto* next = host.data_ptr<std::int32_t>();
  for (const auto& array : arrays) next = std::ranges::copy(array, next).out;
  return host.to(device, at::kInt, /*non_blocking=*/true).split_with_sizes(sizes);
}

HostCopy::HostCopy(const Tensor& tensor, Tensor destination)
    : copy_(std::move(destination)), arrived_(tensor.device().type()) {
  copy_.copy_(tensor, /*non_blocking=*/true);
  if (!tensor.is_cpu()) arrived_.record(at::accelerator::getCurrentStream(tensor.device().index()));
}

const Tensor& HostCopy::wait() const {
  if (arrived_.was_marked_for_recording()) arrived_.synchronize();
  return copy_;
}

}  // namespace hone::ops
