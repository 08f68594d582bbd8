// Products in FP8: E4M3 throughout, with one fresh scale for each matrix. Scales are powers of two,
// so a value rounds the same whatever else is in its pass, unless it is tiny beside the largest.
#pragma once

#include "worker/ops/autograd.h"

namespace hone::ops {

// `values` times the fp32 scalar `scale`. The twin has no scale: its values are the same numbers in
// the compute dtype, which must be bf16 or fp32.
struct Fp8Matrix {
  Tensor values;
  Tensor scale;
};

struct Fp8Forms {
  Fp8Matrix straight;
  // Its rows may be filled up with zeros.
  Fp8Matrix transposed;
};

// Whether FP8 products take a matrix of these sides.
bool suits_fp8(std::int64_t rows, std::int64_t columns);

// Makes the forms that are asked for, in one pass.
Fp8Forms to_fp8(const KernelPlan& plan, const Tensor& x, bool straight, bool transposed);

// a bᵀ + bias, in `dtype`. `fast` lets the card sum with fewer bits, which only the forward pass
// bears.
Tensor fp8_product(const KernelPlan& plan, const Fp8Matrix& a, const Fp8Matrix& b,
                   at::ScalarType dtype, bool fast, const Tensor& bias = {});

// sum += a bᵀ, for an fp32 sum.
void add_fp8_product(const KernelPlan& plan, const Tensor& sum, const Fp8Matrix& a,
                     const Fp8Matrix& b);

}  // namespace hone::ops
