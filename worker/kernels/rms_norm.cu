// The residual addition and RMSNorm in one kernel, so that the sum is not read back from device
// memory. A block takes a row, and its second pass over the row is served by the cache.
#include "worker/kernels/device.cuh"

namespace hone::kernels {
namespace {

template <class T>
__global__ void __launch_bounds__(kThreads) norm_forward(NormForward args) {
  const Index row = Index{blockIdx.x} * args.width;
  float squares = 0;
  for (int column = threadIdx.x * kPack; column < args.width; column += kThreads * kPack) {
    Values<> sum = load<T>(args.x, row + column);
    if (args.residual) {
      // The statistics must be those of the rounded sum, which is all that the backward pass has.
      const Values<> residual = load<T>(args.residual, row + column);
      for (int i = 0; i < kPack; ++i) sum[i] = static_cast<T>(sum[i] + residual[i]);
      store<T>(args.sum, row + column, sum);
    }
    for (int i = 0; i < kPack; ++i) squares += sum[i] * sum[i];
  }
  const float inverse_rms = rsqrtf(reduce_block(squares) / args.width + args.epsilon);
  if (threadIdx.x == 0) args.inverse_rms[blockIdx.x] = inverse_rms;

  for (int column = threadIdx.x * kPack; column < args.width; column += kThreads * kPack) {
    Values<> out = load<T>(args.residual ? args.sum : args.x, row + column);
    const Values<> weight = load<T>(args.weight, column);
    for (int i = 0; i < kPack; ++i) out[i] = out[i] * inverse_rms * weight[i];
    store<T>(args.out, blockIdx.x * args.out_stride + column, out);
  }
}

// Each block walks its share of the rows and keeps its own part of the weight's gradient, which
// needs no atomics and so is repeatable.
template <class T>
__global__ void __launch_bounds__(kThreads) norm_backward(NormBackward args) {
  const Index part = Index{blockIdx.x} * args.width;
  for (Index number = blockIdx.x; number < args.rows; number += gridDim.x) {
    const Index row = number * args.width;
    const float inverse_rms = args.inverse_rms[number];
    float dot = 0;
    for (int column = threadIdx.x * kPack; column < args.width; column += kThreads * kPack) {
      const Values<> d_out = load<T>(args.d_out, row + column);
      const Values<> sum = load<T>(args.sum, row + column);
      const Values<> weight = load<T>(args.weight, column);
      for (int i = 0; i < kPack; ++i) dot += d_out[i] * weight[i] * sum[i];
    }
    const float along = reduce_block(dot) * inverse_rms / args.width;

    for (int column = threadIdx.x * kPack; column < args.width; column += kThreads * kPack) {
      const Values<> d_out = load<T>(args.d_out, row + column);
      const Values<> sum = load<T>(args.sum, row + column);
      const Values<> weight = load<T>(args.weight, column);
      Values<> d_x = args.d_sum ? load<T>(args.d_sum, row + column) : Values<>{};
      for (int i = 0; i < kPack; ++i) {
        d_x[i] += inverse_rms * (d_out[i] * weight[i] - sum[i] * inverse_rms * along);
      }
      store<T>(args.d_x, row + column, d_x);
      if (!args.d_weight_parts) continue;

      const bool first = number == blockIdx.x;
      Values<> d_weight = first ? Values<>{} : load<float>(args.d_weight_parts, part + column);
      for (int i = 0; i < kPack; ++i) d_weight[i] += d_out[i] * sum[i] * inverse_rms;
      store<float>(args.d_weight_parts, part + column, d_weight);
    }
  }
}

}  // namespace

void launch(const NormForward& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    start(norm_forward<decltype(value)>, args.rows, kThreads, stream, args);
  });
}

void launch(const NormBackward& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    start(norm_backward<decltype(value)>, args.blocks, kThreads, stream, args);
  });
}

}  // namespace hone::kernels
