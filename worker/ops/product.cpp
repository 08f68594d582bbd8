#include "worker/ops/product.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace hone::ops {
namespace {

// Most CPUs have no half-precision products. Widening the operands and rounding the result gives
// what a GPU's do, which also sum in fp32.
Tensor widened(const KernelPlan& plan, const Tensor& x) {
  return plan.widens_products() ? x.to(at::kFloat) : x;
}

// It has no backward pass, and a call costs more than a small product. For a matrix with gaps it
// falls back on a loop that is a thousand times slower.
bool suits_onednn(const Tensor& a, const Tensor& b) {
  constexpr std::int64_t kLeastValues = 1 << 14;
  const bool is_recorded = at::GradMode::is_enabled() && (a.requires_grad() || b.requires_grad());
  return a.scalar_type() == at::kFloat && !is_recorded && b.numel() >= kLeastValues &&
         a.is_contiguous() && b.is_non_overlapping_and_dense() && at::hasMKLDNN();
}

Tensor onednn_product(const Tensor& a, const Tensor& b, const Tensor& bias) {
  static const c10::OperatorHandle kLinear =
      c10::Dispatcher::singleton().findSchemaOrThrow("mkldnn::_linear_pointwise", "");
  torch::jit::Stack stack = {a,
                             b.t(),
                             bias.defined() ? c10::IValue(bias.view(-1)) : c10::IValue(),
                             "none",
                             c10::List<std::optional<at::Scalar>>(),
                             ""};
  kLinear.callBoxed(stack);
  return stack.front().toTensor();
}

Tensor multiply_as_given(const KernelPlan& plan, const Tensor& a, const Tensor& b,
                         const Tensor& bias) {
  if (plan.has(Kernel::kOneDnnProducts) && suits_onednn(a, b)) return onednn_product(a, b, bias);
  return bias.defined() ? at::addmm(bias, a, b) : at::mm(a, b);
}

}  // namespace

Tensor product(const KernelPlan& plan, const Tensor& a, const Tensor& b, double scale,
               const Tensor& bias) {
  Tensor result = multiply_as_given(plan, widened(plan, a), widened(plan, b),
                                    bias.defined() ? widened(plan, bias) : bias);
  if (scale != 1) result = result * scale;
  return result.to(a.scalar_type());
}

void add_product(const KernelPlan& plan, Tensor sum, const Tensor& a, const Tensor& b,
                 double scale) {
  const bool is_wider = sum.scalar_type() != a.scalar_type();
  if (is_wider && plan.has(Kernel::kFp32Sums)) {
    at::addmm_out(sum, sum, a, b, at::kFloat, 1, scale);
  } else if (is_wider && plan.has(Kernel::kNativeBf16)) {
    // On a CPU, ATen has no product from bf16 into fp32. Each term is rounded, as under autocast.
    sum.add_(at::mm(a, b), scale);
  } else if (sum.scalar_type() == at::kFloat || !plan.widens_products()) {
    sum.addmm_(a.to(sum.scalar_type()), b.to(sum.scalar_type()), 1, scale);
  } else {
    sum.copy_(at::addmm(widened(plan, sum), widened(plan, a), widened(plan, b), 1, scale));
  }
}

}  // namespace hone::ops
