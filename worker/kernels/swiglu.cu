// SiLU and the gate's product in one pass over the fused gate-and-up product. The backward pass
// recomputes the activation instead of keeping it, and writes both halves of the gradient at once.
#include "worker/kernels/device.cuh"

namespace hone::kernels {
namespace {

__device__ float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Where the element at `offset` of a matrix of that width lies in one whose rows are `stride`
// apart.
__device__ Index restride(Index offset, int width, Index stride) {
  return offset + offset / width * (stride - width);
}

template <class T>
__global__ void __launch_bounds__(kThreads) swiglu_forward(SwigluForward args) {
  const Index offset = thread_index() * kPack;
  if (offset >= args.rows * args.width) return;
  const Index at = restride(offset, args.width, 2 * args.width);
  const Values<> gate = load<T>(args.gate_up, at);
  Values<> out = load<T>(args.gate_up, at + args.width);
  for (int i = 0; i < kPack; ++i) out[i] *= gate[i] * sigmoid(gate[i]);
  store<T>(args.out, restride(offset, args.width, args.out_stride), out);
}

template <class T>
__global__ void __launch_bounds__(kThreads) swiglu_backward(SwigluBackward args) {
  const Index offset = thread_index() * kPack;
  if (offset >= args.rows * args.width) return;
  const Index at = restride(offset, args.width, 2 * args.width);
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
  const Index to = restride(offset, args.width, args.d_gate_up_stride);
  store<T>(args.d_gate_up, to, d_gate);
  store<T>(args.d_gate_up, to + args.width, d_up);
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
