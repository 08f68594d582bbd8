#include "worker/ops/product.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

// Most CPUs have no half-precision products. Widening the operands and rounding the result gives
// what a GPU's do, which also sum in fp32.
Tensor widened(const Tensor& x) { return x.is_cpu() ? x.to(at::kFloat) : x; }

}  // namespace

Tensor product(const Tensor& a, const Tensor& b, double scale, const Tensor& bias) {
  Tensor result = bias.defined() ? at::addmm(widened(bias), widened(a), widened(b))
                                 : at::mm(widened(a), widened(b));
  if (scale != 1) result = result * scale;
  return result.to(a.scalar_type());
}

void add_product(Tensor sum, const Tensor& a, const Tensor& b, double scale) {
  const bool fp32_sum = sum.scalar_type() == at::kFloat;
  if (sum.is_cuda() && has_kernels(sum.device()) && fp32_sum && a.scalar_type() != at::kFloat) {
    at::addmm_out(sum, sum, a, b, at::kFloat, 1, scale);
  } else if (fp32_sum || !sum.is_cpu()) {
    sum.addmm_(a.to(sum.scalar_type()), b.to(sum.scalar_type()), 1, scale);
  } else {
    sum.copy_(at::addmm(widened(sum), widened(a), widened(b), 1, scale));
  }
}

}  // namespace hone::ops
