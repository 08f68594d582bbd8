// The activations of gated MLPs, and the gate on a layer's output.
#pragma once

#include "worker/ops/autograd.h"

namespace hone::ops {

enum class Gate {
  // activation(gate) * up, for rows of [gate | up].
  kSilu,
  kGeluTanh,
  // gpt-oss's, for rows in which gate and up alternate: (up + 1) * gate * sigmoid(1.702 * gate),
  // after cutting gate at 7, and up at -7 and 7.
  kClamped,
};

// The result is half as wide.
Tensor gated(const KernelPlan& plan, const Tensor& gate_up, Gate gate);

// x * sigmoid(gate), for matrices of one shape.
Tensor sigmoid_gated(const KernelPlan& plan, const Tensor& x, const Tensor& gate);

}  // namespace hone::ops
