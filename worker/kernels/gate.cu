// SiLU and the gate's product in one pass over the fused gate-and-up product. The backward pass
// recomputes the activation instead of keeping it, and writes both halves of the gradient at once.
#include "worker/kernels/device.cuh"

namespace hone::kernels {
namespace {

__device__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }

template <class T>
__global__ void __launch_bounds__(kThreads) swiglu_forward(SwigluForward args) {
  const Index offset = thread_index() * kPack;
  const Index row = offset / args.width;
  RowWriter<T> writer(args.out);
  if (row < args.rows) {
    const Index at = offset + row * args.width;
    const Values<> gate = load<T>(args.gate_up, at);
    Values<> out = load<T>(args.gate_up, at + args.width);
    for (int i = 0; i < kPack; ++i) out[i] *= gate[i] * sigmoid(gate[i]);
    writer.put(row, static_cast<int>(offset - row * args.width), out);
  }
  writer.finish();
}

template <class T>
__global__ void __launch_bounds__(kThreads) swiglu_backward(SwigluBackward args) {
  const Index offset = thread_index() * kPack;
  const Index row = offset / args.width;
  RowWriter<T> writer(args.d_gate_up);
  if (row < args.rows) {
    const Index at = offset + row * args.width;
    const Values<> gate = load<T>(args.gate_up, at);
    const Values<> up = load<T>(args.gate_up, at + args.width);
    const Values<> d_out = load<T>(args.d_out, offset);
    Values<> d_gate;
    Values<> d_up;
    for (int i = 0; i < kPack; ++i) {
      const float open = sigmoid(gate[i]);
      d_gate[i] = d_out[i] * up[i] * open * (1 + gate[i] * (1 - open));
      d_up[i] = d_out[i] * gate[i] * open;
    }
    const auto column = static_cast<int>(offset - row * args.width);
    writer.put(row, column, d_gate);
    writer.put(row, column + args.width, d_up);
  }
  writer.finish();
}

}  // namespace

void launch(const SwigluForward& args, Stream stream) {
  const Index blocks = blocks_for(args.rows * args.width / kPack);
  with_type(args.element, [&](auto value) {
    start(swiglu_forward<decltype(value)>, blocks, kThreads, stream, args);
  });
}

void launch(const SwigluBackward& args, Stream stream) {
  const Index blocks = blocks_for(args.rows * args.width / kPack);
  with_type(args.element, [&](auto value) {
    start(swiglu_backward<decltype(value)>, blocks, kThreads, stream, args);
  });
}

}  // namespace hone::kernels
