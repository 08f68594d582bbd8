#include "worker/ops/swiglu.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {

Tensor swiglu(const KernelPlan& plan, const Tensor& gate_up) {
  if (!takes(plan, Kernel::kSwiglu, gate_up, 2L * kernels::kPack)) {
    const Tensors halves = gate_up.to(at::kFloat).chunk(2, 1);
    return (at::silu(halves[0]) * halves[1]).to(gate_up.scalar_type());
  }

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

}  // namespace hone::ops
