#include "worker/ops/gate.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

Tensor plain_gated(const Tensor& gate_up, Gate gate) {
  if (gate == Gate::kGeluTanh) {
    // It rounds after each step, as checkpoints of T5 that resume on this path expect.
    const Tensors halves = gate_up.chunk(2, 1);
    return at::gelu(halves[0], "tanh") * halves[1];
  }
  const Tensor wide = gate_up.to(at::kFloat);
  if (gate == Gate::kSilu) {
    const Tensors halves = wide.chunk(2, 1);
    return at::silu(halves[0]) * halves[1];
  }
  const Tensors pairs = wide.unflatten(1, {-1, 2}).unbind(2);
  const Tensor cut = pairs[0].clamp_max(7);
  return (pairs[1].clamp(-7, 7) + 1) * (cut * (1.702 * cut).sigmoid());
}

kernels::Gate gate_form_of(Gate gate) {
  if (gate == Gate::kSilu) return kernels::Gate::kSilu;
  return gate == Gate::kGeluTanh ? kernels::Gate::kGeluTanh : kernels::Gate::kClamped;
}

Recording gated_kernel(const KernelPlan& plan, const Tensor& gate_up, kernels::Gate form) {
  const kernels::Element element = element_of(gate_up);
  const std::int64_t rows = gate_up.size(0);
  const int width = static_cast<int>(gate_up.size(1) / 2);
  const Tensor out = new_rows(plan, gate_up, rows, width);
  run_kernel(kernels::SwigluForward{element, form, rows, width, data_of(gate_up), rows_of(out)},
             gate_up, rows);
  const auto backward = [=](const Tensors& d) {
    if (!d[0].defined()) return Tensors{};
    const Tensor d_out = d[0].contiguous();
    const Tensor d_gate_up = new_rows(plan, gate_up, rows, gate_up.size(1));
    run_kernel(kernels::SwigluBackward{element, form, rows, width, data_of(gate_up), data_of(d_out),
                                       rows_of(d_gate_up)},
               gate_up, rows);
    return Tensors{d_gate_up};
  };
  return {{out}, backward};
}

kernels::SigmoidGate describe_gate(const Tensor& x, const Tensor& gate) {
  return {.element = element_of(x),
          .rows = x.size(0),
          .width = static_cast<int>(x.size(1)),
          .x = x.data_ptr(),
          .x_stride = x.stride(0),
          .gate = gate.data_ptr(),
          .gate_stride = gate.stride(0)};
}

Recording sigmoid_gated_kernel(const KernelPlan& plan, const Tensor& x, const Tensor& gate) {
  const Tensor out = new_rows(plan, x, x.size(0), x.size(1));
  run_kernel(kernels::SigmoidGateForward{describe_gate(x, gate), rows_of(out)}, x, x.size(0));
  const auto backward = [x, gate](const Tensors& d) {
    if (!d[0].defined()) return Tensors{};
    const Tensor d_out = d[0].contiguous();
    const Tensor d_x = x.new_empty(x.sizes());
    const Tensor d_gate = x.new_empty(x.sizes());
    run_kernel(kernels::SigmoidGateBackward{describe_gate(x, gate), data_of(d_out), data_of(d_x),
                                            data_of(d_gate)},
               x, x.size(0));
    return Tensors{d_x, d_gate};
  };
  return {{out}, backward};
}

}  // namespace

Tensor gated(const KernelPlan& plan, const Tensor& gate_up, Gate gate) {
  if (!takes(plan, Kernel::kSwiglu, gate_up, 2L * kernels::kPack))
    return plain_gated(gate_up, gate).to(gate_up.scalar_type());
  return record({gate_up}, false,
                [&] { return gated_kernel(plan, gate_up.contiguous(), gate_form_of(gate)); })[0];
}

Tensor sigmoid_gated(const KernelPlan& plan, const Tensor& x, const Tensor& gate) {
  TORCH_CHECK(x.dim() == 2 && x.sizes() == gate.sizes() && x.dtype() == gate.dtype(),
              "sigmoid_gated expects matrices of one shape and dtype, and got ", x.dtype(),
              x.sizes(), " and ", gate.dtype(), gate.sizes());
  if (!takes(plan, Kernel::kSwiglu, x))
    return (x.to(at::kFloat) * gate.to(at::kFloat).sigmoid()).to(x.scalar_type());
  return record({x, gate}, false,
                [&] { return sigmoid_gated_kernel(plan, as_rows(x), as_rows(gate)); })[0];
}

}  // namespace hone::ops
