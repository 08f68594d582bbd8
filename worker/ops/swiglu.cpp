#include "worker/ops/swiglu.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {

Tensor swiglu(const Tensor& gate_up) {
  if (!has_kernels_for(gate_up, 2L * kernels::kPack)) {
    const Tensors halves = gate_up.to(at::kFloat).chunk(2, 1);
    return (at::silu(halves[0]) * halves[1]).to(gate_up.scalar_type());
  }

  const kernels::Element element = element_of(gate_up);
  const std::int64_t rows = gate_up.size(0);
  const int width = static_cast<int>(gate_up.size(1) / 2);
  const auto backward = [=](const Tensors& d) {
    const Tensor d_out = d[0].contiguous();
    const Tensor d_gate_up = new_rows(gate_up, rows, gate_up.size(1));
    launch(kernels::SwigluBackward{element, rows, width, data_of(gate_up), data_of(d_out),
                                   d_gate_up.data_ptr(), d_gate_up.stride(0)},
           stream_of(gate_up));
    return Tensors{d_gate_up};
  };
  return record({gate_up}, false, [&]() -> Recording {
    const Tensor out = new_rows(gate_up, rows, width);
    launch(kernels::SwigluForward{element, rows, width, data_of(gate_up), out.data_ptr(),
                                  out.stride(0)},
           stream_of(gate_up));
    return {{out}, backward};
  })[0];
}

}  // namespace hone::ops
