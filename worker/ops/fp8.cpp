#include "worker/ops/fp8.h"

#include "worker/ops/dispatch.h"
#include "worker/ops/product.h"

namespace hone::ops {
namespace {

constexpr std::int64_t kMostBlocks = 1024;

Tensor round_plain(const Tensor& x) {
  const auto [least, most] = at::aminmax(x);
  const Tensor largest = at::maximum(-least, most).to(at::kFloat);
  const auto [mantissa, exponent] = at::frexp(largest);
  const Tensor power = (exponent + mantissa.gt(kernels::kFp8TopMantissa) - kernels::kFp8TopExponent)
                           .clamp_min(kernels::kFp8LeastExponent);
  const Tensor scale = at::exp2(power.to(at::kFloat)).masked_fill(largest.isinf(), NAN);
  return (x / scale).to(at::kFloat8_e4m3fn).to(x.scalar_type()).mul_(scale);
}

Fp8Forms cast_kernel(const Tensor& x, bool straight, bool transposed) {
  // The kernel that wrote the matrix may have found its maxima already.
  float* const known = maxima_of(x);
  const std::int64_t blocks =
      known ? kernels::kMaxima
            : std::min(x.numel() / (kernels::kThreads * kernels::kPack) + 1, kMostBlocks);
  const Tensor parts = known ? Tensor() : x.new_empty({blocks}, at::kFloat);
  const Tensor scale = x.new_empty({}, at::kFloat);
  launch(kernels::Fp8Scale{element_of(x), x.numel(), static_cast<int>(blocks),
                           known ? nullptr : data_of(x), known ? known : floats_of(parts),
                           floats_of(scale)},
         stream_of(x));

  const std::int64_t filled_rows =
      (x.size(0) + kernels::kFp8Pack - 1) / kernels::kFp8Pack * kernels::kFp8Pack;
  const auto bytes_if = [&](bool wanted, at::IntArrayRef shape) {
    return Fp8Matrix{wanted ? x.new_empty(shape, at::kFloat8_e4m3fn) : Tensor(), scale};
  };
  Fp8Forms forms{bytes_if(straight, x.sizes()), bytes_if(transposed, {x.size(1), filled_rows})};
  launch(kernels::Fp8Cast{element_of(x), x.size(0), static_cast<int>(x.size(1)), data_of(x),
                          floats_of(scale), data_of(forms.straight.values),
                          data_of(forms.transposed.values)},
         stream_of(x));
  return forms;
}

}  // namespace

bool suits_fp8(std::int64_t rows, std::int64_t columns) {
  return rows % kernels::kFp8Pack == 0 && columns % kernels::kFp8Pack == 0;
}

Fp8Forms to_fp8(const KernelPlan& plan, const Tensor& x, bool straight, bool transposed) {
  if (plan.has(Kernel::kFp8)) return cast_kernel(x.contiguous(), straight, transposed);
  const Tensor rounded = round_plain(x);
  return {Fp8Matrix{rounded}, Fp8Matrix{rounded.t()}};
}

Tensor fp8_product(const KernelPlan& plan, const Fp8Matrix& a, const Fp8Matrix& b,
                   at::ScalarType dtype, bool fast, const Tensor& bias) {
  if (!plan.has(Kernel::kFp8)) return product(plan, a.values, b.values.t(), 1, bias);
  const auto optional_bias = bias.defined() ? std::optional(bias) : std::nullopt;
  return at::_scaled_mm(a.values, b.values.t(), a.scale, b.scale, optional_bias, {}, dtype, fast);
}

void add_fp8_product(const KernelPlan& plan, const Tensor& sum, const Fp8Matrix& a,
                     const Fp8Matrix& b) {
  if (!plan.has(Kernel::kFp8)) return add_product(plan, sum, a.values, b.values.t());
  // ATen's FP8 product cannot add to its output.
  sum.add_(fp8_product(plan, a, b, at::kFloat, /*fast=*/false));
}

}  // namespace hone::ops
