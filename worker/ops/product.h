// Matrix products in the compute dtype, which sum in fp32 on every device.
#pragma once

#include "worker/ops/autograd.h"

namespace hone::ops {

// With more rows than this, a library's product is faster than Hone's own for a CPU.
inline constexpr std::int64_t kMostThinRows = 48;

// scale * (a b + bias)
Tensor product(const KernelPlan& plan, const Tensor& a, const Tensor& b, double scale = 1,
               const Tensor& bias = {});

// sum += scale * a b. The sum may be fp32 when the operands are not.
void add_product(const KernelPlan& plan, Tensor sum, const Tensor& a, const Tensor& b,
                 double scale = 1);

}  // namespace hone::ops
