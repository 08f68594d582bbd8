#include "worker/ops/norm.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

// Enough to fill the largest card, and few enough that the weight's parts stay in its cache.
constexpr std::int64_t kBackwardBlocks = 1024;

Tensor backward_kernel(const Tensors& d, const Tensor& sum, const Tensor& inverse_rms,
                       const Weight& weight) {
  const Tensor d_out = d[0].defined() ? d[0].contiguous() : at::zeros_like(sum);
  const Tensor d_sum = d.size() > 1 && d[1].defined() ? d[1].contiguous() : Tensor();
  const std::int64_t blocks = std::min(sum.size(0), kBackwardBlocks);
  const Tensor parts = weight.trained() ? inverse_rms.new_empty({blocks, sum.size(1)}) : Tensor();
  Tensor d_x = at::empty_like(sum);
  launch(kernels::NormBackward{.element = element_of(sum),
                               .rows = sum.size(0),
                               .width = static_cast<int>(sum.size(1)),
                               .blocks = static_cast<int>(blocks),
                               .d_out = data_of(d_out),
                               .d_sum = data_of(d_sum),
                               .sum = data_of(sum),
                               .weight = data_of(weight.value),
                               .inverse_rms = floats_of(inverse_rms),
                               .d_x = data_of(d_x),
                               .d_weight_parts = floats_of(parts)},
         stream_of(sum));
  if (weight.trained()) weight.grad.add_(parts.sum(0));
  return d_x;
}

Recording forward_kernel(const Tensor& x, const Tensor& residual, const Weight& weight,
                         double epsilon) {
  const Tensor sum = residual.defined() ? at::empty_like(x) : x;
  const Tensor out = new_rows(x, x.size(0), x.size(1));
  const Tensor inverse_rms = at::empty({x.size(0)}, x.options().dtype(at::kFloat));
  launch(kernels::NormForward{.element = element_of(x),
                              .rows = x.size(0),
                              .width = static_cast<int>(x.size(1)),
                              .epsilon = static_cast<float>(epsilon),
                              .x = data_of(x),
                              .residual = data_of(residual),
                              .weight = data_of(weight.value),
                              .sum = data_of(sum),
                              .out = out.data_ptr(),
                              .inverse_rms = floats_of(inverse_rms),
                              .out_stride = out.stride(0)},
         stream_of(x));
  return {residual.defined() ? Tensors{out, sum} : Tensors{out},
          [sum = sum.detach(), inverse_rms, weight](const Tensors& d) {
            const Tensor d_x = backward_kernel(d, sum, inverse_rms, weight);
            return Tensors{d_x, d_x};
          }};
}

}  // namespace

Tensor plain_rms_norm(const Tensor& x, const Weight& weight, double epsilon) {
  const Tensor wide = x.to(at::kFloat);
  return wide * (wide.square().mean(-1, true) + epsilon).rsqrt() * tracked(weight).to(at::kFloat);
}

Normed add_rms_norm(const Tensor& x, const Tensor& residual, const Weight& weight, double epsilon) {
  if (!has_kernels_for(x)) {
    const Tensor sum = residual.defined() ? x + residual : x;
    return {plain_rms_norm(sum, weight, epsilon).to(x.scalar_type()), sum};
  }
  const Tensors outputs = record({x, residual}, weight.trained(),
                                 [&] { return forward_kernel(x, residual, weight, epsilon); });
  return {outputs[0], residual.defined() ? outputs[1] : x};
}

Normed add_layer_norm(const Tensor& x, const Tensor& residual, const Weight& weight,
                      const Weight& bias, double epsilon) {
  const Tensor sum = residual.defined() ? x + residual : x;
  const Tensor out = at::layer_norm(sum.to(at::kFloat), {x.size(1)}, tracked(weight).to(at::kFloat),
                                    tracked(bias).to(at::kFloat), epsilon);
  return {out.to(x.scalar_type()), sum};
}

}  // namespace hone::ops
