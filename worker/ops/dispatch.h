// Chooses between a fused operation and its plain twin.
#pragma once

#include <span>

#include "worker/kernels/kernels.h"
#include "worker/ops/autograd.h"

namespace hone::ops {

// For the whole process, and not to be changed between a forward pass and its backward pass.
void set_plain(bool plain);
bool is_plain();

// The paths that are off unless a job asks for them. The same holds of these.
struct Experiments {
  // cuDNN's attention for a pass of equally long sequences.
  bool dense_attention = false;
  // The columns that `new_rows` leaves free after each row, for wide_lora.h.
  std::int64_t room = 0;
};
void set_experiments(const Experiments& chosen);
const Experiments& experiments();

// An uninitialised matrix for a kernel to write, which a linear layer reads next.
Tensor new_rows(const Tensor& like, std::int64_t rows, std::int64_t width);

// The arrays as tensors on the device, by one copy that does not wait.
Tensors send_together(const std::vector<std::span<const std::int32_t>>& arrays, at::Device device);

// Whether Hone's kernels are to be used on the device.
bool has_kernels(at::Device device);
// The same for a matrix, whose width must also suit them.
bool has_kernels_for(const Tensor& matrix, std::int64_t width_multiple = kernels::kPack);

// The arguments of a kernel.
kernels::Element element_of(const Tensor& tensor);
kernels::Stream stream_of(const Tensor& tensor);
// Null for an undefined tensor. Checks what the kernels assume: contiguity and alignment.
void* data_of(const Tensor& tensor);
inline float* floats_of(const Tensor& tensor) {
  return tensor.defined() ? tensor.data_ptr<float>() : nullptr;
}

}  // namespace hone::ops
