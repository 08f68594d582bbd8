#include "worker/ops/norm.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

// What the forward kernel leaves for the backward one.
struct Statistics {
  Tensor sum;
  Tensor inverse_rms;
  Tensor mean;
};

Tensor backward_kernel(const KernelPlan& plan, const Tensors& d, const Statistics& kept,
                       const Norm& norm) {
  const Tensor& sum = kept.sum;
  const Tensor d_out = d[0].defined() ? d[0].contiguous() : at::zeros_like(sum);
  const Tensor d_sum = d.size() > 1 && d[1].defined() ? as_rows(d[1]) : Tensor();
  const std::int64_t blocks = backward_blocks(plan, sum.size(0));
  const auto parts_for = [&](const Weight* weight) {
    return is_trained(weight) ? kept.inverse_rms.new_empty({blocks, sum.size(1)}) : Tensor();
  };
  const Tensor weight_parts = parts_for(norm.weight);
  const Tensor bias_parts = parts_for(norm.bias);
  Tensor d_x = new_rows(plan, sum, sum.size(0), sum.size(1));
  run_kernel(kernels::NormBackward{.element = element_of(sum),
                                   .rows = sum.size(0),
                                   .width = static_cast<int>(sum.size(1)),
                                   .blocks = static_cast<int>(blocks),
                                   .offset = static_cast<float>(norm.offset),
                                   .d_out = data_of(d_out),
                                   .d_sum = d_sum.defined() ? d_sum.data_ptr() : nullptr,
                                   .d_sum_stride = d_sum.defined() ? d_sum.stride(0) : 0,
                                   .sum = data_of(sum),
                                   .weight = data_of(norm.weight->value),
                                   .inverse_rms = floats_of(kept.inverse_rms),
                                   .mean = floats_of(kept.mean),
                                   .d_x = rows_of(d_x),
                                   .d_weight_parts = floats_of(weight_parts),
                                   .d_bias_parts = floats_of(bias_parts)},
             sum, blocks);
  if (weight_parts.defined()) norm.weight->grad.add_(weight_parts.sum(0));
  if (bias_parts.defined()) norm.bias->grad.add_(bias_parts.sum(0));
  return d_x;
}

Recording forward_kernel(const KernelPlan& plan, const Tensor& x, const Tensor& residual,
                         const Norm& norm) {
  const Tensor sum = residual.defined() ? at::empty_like(x) : x;
  const Tensor out = new_rows(plan, x, x.size(0), x.size(1));
  const auto for_each_row = [&] { return x.new_empty({x.size(0)}, at::kFloat); };
  const Statistics kept{sum.detach(), for_each_row(), norm.centres ? for_each_row() : Tensor()};
  run_kernel(kernels::NormForward{.element = element_of(x),
                                  .rows = x.size(0),
                                  .width = static_cast<int>(x.size(1)),
                                  .epsilon = static_cast<float>(norm.epsilon),
                                  .offset = static_cast<float>(norm.offset),
                                  .x = data_of(x),
                                  .residual = data_of(residual),
                                  .weight = data_of(norm.weight->value),
                                  .bias = norm.bias ? data_of(norm.bias->value) : nullptr,
                                  .sum = data_of(sum),
                                  .out = rows_of(out),
                                  .inverse_rms = floats_of(kept.inverse_rms),
                                  .mean = floats_of(kept.mean)},
             x, x.size(0));
  return {residual.defined() ? Tensors{out, sum} : Tensors{out},
          [plan, kept, norm](const Tensors& d) {
            const Tensor d_x = backward_kernel(plan, d, kept, norm);
            return Tensors{d_x, d_x};
          }};
}

Tensor plain_gain(const Weight& weight, double offset) {
  const Tensor wide = tracked(weight).to(at::kFloat);
  return offset == 0 ? wide : wide + offset;
}

Tensor plain_norm(const Tensor& x, const Norm& norm) {
  if (!norm.centres) return plain_rms_norm(x, *norm.weight, norm.epsilon, norm.offset);
  return at::layer_norm(x.to(at::kFloat), {x.size(1)}, plain_gain(*norm.weight, norm.offset),
                        norm.bias ? tracked(*norm.bias).to(at::kFloat) : Tensor(), norm.epsilon);
}

}  // namespace

Tensor plain_rms_norm(const Tensor& x, double epsilon) {
  const Tensor wide = x.to(at::kFloat);
  return wide * (wide.square().mean(-1, true) + epsilon).rsqrt();
}

Tensor plain_rms_norm(const Tensor& x, const Weight& weight, double epsilon, double offset) {
  return plain_rms_norm(x, epsilon) * plain_gain(weight, offset);
}

Normed add_and_norm(const KernelPlan& plan, const Tensor& x, const Tensor& residual,
                    const Norm& norm) {
  if (!takes(plan, norm.centres ? Kernel::kLayerNorm : Kernel::kRmsNorm, x)) {
    const Tensor sum = residual.defined() ? x + residual : x;
    return {plain_norm(sum, norm).to(x.scalar_type()), sum};
  }
  const Tensors outputs =
      record({x, residual}, is_trained(norm.weight) || is_trained(norm.bias), [&] {
        // Where norms follow their layers, one norm's output is the next one's residual.
        return forward_kernel(plan, x.contiguous(),
                              residual.defined() ? residual.contiguous() : residual, norm);
      });
  return {outputs[0], residual.defined() ? outputs[1] : x};
}

}  // namespace hone::ops
