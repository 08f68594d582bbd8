// How Hone's operations meet LibTorch's autograd.
//
// Autograd carries the gradients of activations only. The gradient of a weight is added straight to
// its fp32 buffer, which saves a copy of it in the compute dtype and a pass over both.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <functional>
#include <memory>
#include <vector>

#include "arch/kernels/kernel_plan.h"

namespace hone::ops {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using arch::Kernel;
using arch::KernelPlan;

// The compute dtype, which activations and working copies have.
inline at::ScalarType dtype_of(const KernelPlan& plan) {
  if (plan.dtype == arch::Dtype::kFp32) return at::kFloat;
  return plan.dtype == arch::Dtype::kFp16 ? at::kHalf : at::kBFloat16;
}
// For long sums and the optimizer's scalars.
inline at::ScalarType sum_dtype(const KernelPlan& plan) {
  return plan.has_fp64 ? at::kDouble : at::kFloat;
}

struct Fp8Forms;

struct Weight {
  // In the compute dtype. It never requires a gradient itself.
  Tensor value;
  // fp32; undefined if the weight is frozen.
  Tensor grad;
  // Rows and columns of its storage past those of a frozen matrix, for wide_lora.h.
  std::int64_t margin = 0;
  // Made by the first pass that needs them, and reset by whoever changes any trained value: its
  // forms for products in FP8, and for DoRA's magnitudes the lengths of the rows that they replace.
  mutable std::shared_ptr<const Fp8Forms> fp8;
  mutable Tensor row_norms;

  bool trained() const { return grad.defined(); }
  Tensor with_margin() const {
    return value.as_strided({value.size(0) + margin, value.size(1) + margin}, value.strides());
  }
};

inline bool is_trained(const Weight* weight) { return weight && weight->trained(); }

// The weight's value, for use in ordinary ATen code. Its gradient ends up in `weight.grad`.
Tensor tracked(const Weight& weight);

// What a hand-written operation computed, and how to differentiate it.
struct Recording {
  Tensors outputs;
  // From the outputs' gradients, undefined for one that was not used, to the inputs'. It runs once.
  // It may hold inputs, but an output only as a detach() of it, or neither is ever freed.
  std::function<Tensors(const Tensors&)> backward;
};

// Runs `forward` without autograd, and makes it one node of the graph. Inputs may be undefined.
// `trains_weights` asks for the backward pass even if no input needs a gradient.
Tensors record(const Tensors& inputs, bool trains_weights,
               const std::function<Recording()>& forward);

// Runs `forward` but keeps only its inputs, and runs it again in the backward pass. With `on_host`,
// the first of them waits in the host's memory.
Tensors recomputed(const Tensors& inputs, const std::function<Tensors(const Tensors&)>& forward,
                   bool on_host = false);

}  // namespace hone::ops
