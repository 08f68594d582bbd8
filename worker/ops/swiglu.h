#pragma once

#include "worker/ops/autograd.h"

namespace hone::ops {

// silu(gate) * up, for rows of [gate | up].
Tensor swiglu(const KernelPlan& plan, const Tensor& gate_up);

}  // namespace hone::ops
