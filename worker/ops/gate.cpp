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

}  // namespace

Tensor gated(const KernelPlan& plan, const Tensor& gate_up, Gate gate) {
  if (gate != Gate::kSilu || !takes(plan, Kernel::kSwiglu, gate_up, 2L * kernels::kPack))
    return plain_gated(gate_up, gate).to(gate_up.scalar_type());

  const kernels::Element element = element_of(gate_up);
  const std::int64_t rows = gate_up.size(0);
  const int width = static_cast<int>(gate_up.size(1) / 2);
  const auto backward = [=](const Tensors& d) {
    const Tensor d_out = d[0].contiguous();
    const Tensor d_gate_up = new_rows(plan, gate_up, rows, gate_up.size(1));
    run_kernel(kernels::SwigluBackward{element, rows, width, data_of(gate_up), data_of(d_out),
                                       rows_of(d_gate_up)},
               gate_up, rows);
    return Tensors{d_gate_up};
  };
  return record({gate_up}, false, [&]() -> Recording {
    const Tensor out = new_rows(plan, gate_up, rows, width);
    run_kernel(kernels::SwigluForward{element, rows, width, data_of(gate_up), rows_of(out)},
               gate_up, rows);
    return {{out}, backward};
  })[0];
}

Tensor sigmoid_gated(const KernelPlan& /*plan*/, const Tensor& x, const Tensor& gate) {
  return (x.to(at::kFloat) * gate.to(at::kFloat).sigmoid()).to(x.scalar_type());
}

}  // namespace hone::ops
