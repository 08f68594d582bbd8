#include "worker/ops/dispatch.h"

#include <ATen/DeviceAccelerator.h>

#include <atomic>

namespace hone::ops {
namespace {

std::atomic<bool> plain_requested = false;
Experiments chosen_experiments;

bool card_is_tuned(int index) {
  static const std::vector<bool> kTuned = [] {
    std::vector<bool> tuned;
    while (const auto card = kernels::find_card(static_cast<int>(tuned.size()))) {
      tuned.push_back(card->tuned);
    }
    return tuned;
  }();
  return index < std::ssize(kTuned) && kTuned[index];
}

}  // namespace

void set_plain(bool plain) { plain_requested = plain; }
bool is_plain() { return plain_requested; }

void set_experiments(const Experiments& chosen) { chosen_experiments = chosen; }
const Experiments& experiments() { return chosen_experiments; }

Tensor new_rows(const Tensor& like, std::int64_t rows, std::int64_t width) {
  if (experiments().room == 0) return like.new_empty({rows, width});
  // To autograd it must not be a view, since the rest of its storage is written later.
  return like.new_empty({rows, width + experiments().room}).narrow(1, 0, width).variable_data();
}

Tensors send_together(const std::vector<std::span<const std::int32_t>>& arrays, at::Device device) {
  std::vector<std::int64_t> sizes;
  std::int64_t total = 0;
  for (const auto& array : arrays) total += sizes.emplace_back(std::ssize(array));
  const Tensor host =
      at::empty({total}, at::TensorOptions(at::kInt).pinned_memory(!device.is_cpu()));
  auto* next = host.data_ptr<std::int32_t>();
  for (const auto& array : arrays) next = std::ranges::copy(array, next).out;
  return host.to(device, at::kInt, /*non_blocking=*/true).split_with_sizes(sizes);
}

bool has_kernels(at::Device device) {
  if (is_plain()) return false;
  return device.is_cuda() ? card_is_tuned(device.index())
                          : device.is_cpu() && kernels::run_on_host();
}

bool has_kernels_for(const Tensor& matrix, std::int64_t width_multiple) {
  return has_kernels(matrix.device()) && matrix.size(-1) % width_multiple == 0;
}

kernels::Element element_of(const Tensor& tensor) {
  if (tensor.scalar_type() == at::kBFloat16) return kernels::Element::kBFloat16;
  if (tensor.scalar_type() == at::kHalf) return kernels::Element::kHalf;
  TORCH_CHECK(tensor.scalar_type() == at::kFloat, "no kernel takes ", tensor.scalar_type());
  return kernels::Element::kFloat;
}

kernels::Stream stream_of(const Tensor& tensor) {
  if (tensor.is_cpu()) return nullptr;
  return at::accelerator::getCurrentStream(tensor.device().index()).native_handle();
}

void* data_of(const Tensor& tensor) {
  if (!tensor.defined()) return nullptr;
  TORCH_CHECK(
      tensor.is_contiguous() && reinterpret_cast<std::uintptr_t>(tensor.data_ptr()) % 16 == 0,
      "a kernel was given a tensor that is not contiguous and aligned");
  return tensor.data_ptr();
}

}  // namespace hone::ops
