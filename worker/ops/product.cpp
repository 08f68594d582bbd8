#include "worker/ops/product.h"

#include <ATen/ceil_div.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

// Most CPUs have no half-precision products. Widening the operands and rounding the result gives
// what a GPU's do, which also sum in fp32.
Tensor widened(const KernelPlan& plan, const Tensor& x) {
  return plan.widens_products() ? x.to(at::kFloat) : x;
}

bool is_recorded(const Tensor& a, const Tensor& b) {
  return at::GradMode::is_enabled() && (a.requires_grad() || b.requires_grad());
}

bool suits_thin_product(const KernelPlan& plan, const Tensor& a, const Tensor& b) {
  return takes(plan, Kernel::kThinProducts, a) && a.size(0) <= kMostThinRows && a.numel() > 0 &&
         b.stride(0) == 1 && b.scalar_type() == a.scalar_type() && !is_recorded(a, b);
}

Tensor thin_product(const Tensor& a, const Tensor& b, double scale, const Tensor& bias) {
  const Tensor x = a.to(at::kFloat).contiguous();
  Tensor out = a.new_empty({a.size(0), b.size(1)});
  const kernels::host::ThinProduct args{.element = element_of(a),
                                        .rows = static_cast<int>(a.size(0)),
                                        .inputs = static_cast<int>(a.size(1)),
                                        .outputs = b.size(1),
                                        .scale = static_cast<float>(scale),
                                        .x = floats_of(x),
                                        .weight = b.data_ptr(),
                                        .stride = b.stride(1),
                                        .bias = bias.defined() ? bias.data_ptr() : nullptr,
                                        .out = out.data_ptr()};
  in_parallel(typeid(args), at::ceil_div<std::int64_t>(b.size(1), kernels::host::kPanelOutputs),
              b.numel(), [&](kernels::host::Items some) { kernels::host::run(args, some); });
  return out;
}

// It has no backward pass, and a call costs more than a small product. For a matrix with gaps it
// falls back on a loop that is a thousand times slower.
bool suits_onednn(const Tensor& a, const Tensor& b) {
  constexpr std::int64_t kLeastValues = 1 << 14;
  return a.scalar_type() == at::kFloat && !is_recorded(a, b) && b.numel() >= kLeastValues &&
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
  const bool trains_bias = bias.defined() && bias.requires_grad();
  if (suits_thin_product(plan, a, b) && !trains_bias) return thin_product(a, b, scale, bias);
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
