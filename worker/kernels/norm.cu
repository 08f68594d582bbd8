// The residual addition and RMSNorm or LayerNorm in one kernel, so that the sum is not read back
// from device memory. A block takes a row, and its later passes over the row are served by the
// cache.
#include "worker/kernels/device.cuh"

namespace hone::kernels {
namespace {

constexpr int kStep = kThreads * kPack;

template <class T, class Args>
__device__ Values<> load_weight(const Args& args, int column) {
  Values<> weight = load<T>(args.weight, column);
  for (int i = 0; i < kPack; ++i) weight[i] += args.offset;
  return weight;
}

template <class T, bool kCentres>
__global__ void __launch_bounds__(kThreads) norm_forward(NormForward args) {
  const Index row = Index{blockIdx.x} * args.width;
  const void* summed = args.residual ? args.sum : args.x;
  float total = 0;
  for (int column = threadIdx.x * kPack; column < args.width; column += kStep) {
    Values<> sum = load<T>(args.x, row + column);
    if (args.residual) {
      // The statistics must be those of the rounded sum, which is all that the backward pass has.
      const Values<> residual = load<T>(args.residual, row + column);
      for (int i = 0; i < kPack; ++i) sum[i] = static_cast<T>(sum[i] + residual[i]);
      store<T>(args.sum, row + column, sum);
    }
    for (int i = 0; i < kPack; ++i) total += kCentres ? sum[i] : sum[i] * sum[i];
  }

  float mean = 0;
  if constexpr (kCentres) {
    // The mean of the squares less the square of the mean would lose the variance's digits.
    mean = reduce_block(total) / args.width;
    if (threadIdx.x == 0) write(args.mean + blockIdx.x, mean);
    total = 0;
    for (int column = threadIdx.x * kPack; column < args.width; column += kStep) {
      const Values<> sum = load<T>(summed, row + column);
      for (int i = 0; i < kPack; ++i) total += (sum[i] - mean) * (sum[i] - mean);
    }
  }
  const float variance = reduce_block(total) / args.width;
  // An infinite variance makes LayerNorm's row NaN, as in ATen, so that the step is skipped.
  const float overflow = kCentres ? 0 * variance : 0;
  const float inverse_rms = rsqrtf(variance + args.epsilon) + overflow;
  if (threadIdx.x == 0) write(args.inverse_rms + blockIdx.x, inverse_rms);

  RowWriter<T> writer(args.out);
  for (int column = threadIdx.x * kPack; column < args.width; column += kStep) {
    const Values<> sum = load<T>(summed, row + column);
    const Values<> weight = load_weight<T>(args, column);
    Values<> out = kCentres && args.bias ? load<T>(args.bias, column) : Values<>{};
    for (int i = 0; i < kPack; ++i) out[i] += (sum[i] - mean) * inverse_rms * weight[i];
    writer.put(blockIdx.x, column, out);
  }
  writer.finish();
}

__device__ void add_to_part(float* parts, Index offset, bool is_first, const Values<>& term) {
  if (!parts) return;
  Values<> part = is_first ? Values<>{} : load<float>(parts, offset);
  for (int i = 0; i < kPack; ++i) part[i] += term[i];
  store<float>(parts, offset, part);
}

// Each block walks its share of the rows and keeps its own part of the weight's gradient, which
// needs no atomics and so is repeatable.
template <class T, bool kCentres>
__global__ void __launch_bounds__(kThreads) norm_backward(NormBackward args) {
  const Index part = Index{blockIdx.x} * args.width;
  RowWriter<T> writer(args.d_x);
  for (Index number = blockIdx.x; number < args.rows; number += gridDim.x) {
    const Index row = number * args.width;
    const float inverse_rms = read(args.inverse_rms + number);
    const float mean = kCentres ? read(args.mean + number) : 0;
    float dot = 0;
    float total = 0;
    for (int column = threadIdx.x * kPack; column < args.width; column += kStep) {
      const Values<> d_out = load<T>(args.d_out, row + column);
      const Values<> sum = load<T>(args.sum, row + column);
      const Values<> weight = load_weight<T>(args, column);
      for (int i = 0; i < kPack; ++i) {
        dot += d_out[i] * weight[i] * (sum[i] - mean);
        total += d_out[i] * weight[i];
      }
    }
    const float along = reduce_block(dot) * inverse_rms / args.width;
    const float shift = kCentres ? reduce_block(total) / args.width : 0;

    for (int column = threadIdx.x * kPack; column < args.width; column += kStep) {
      const Values<> d_out = load<T>(args.d_out, row + column);
      const Values<> sum = load<T>(args.sum, row + column);
      const Values<> weight = load_weight<T>(args, column);
      Values<> d_x =
          args.d_sum ? load<T>(args.d_sum, number * args.d_sum_stride + column) : Values<>{};
      Values<> d_weight;
      for (int i = 0; i < kPack; ++i) {
        const float normed = (sum[i] - mean) * inverse_rms;
        d_x[i] += inverse_rms * (d_out[i] * weight[i] - shift - normed * along);
        d_weight[i] = d_out[i] * normed;
      }
      writer.put(number, column, d_x);
      add_to_part(args.d_weight_parts, part + column, number == blockIdx.x, d_weight);
      if (kCentres) add_to_part(args.d_bias_parts, part + column, number == blockIdx.x, d_out);
    }
  }
  writer.finish();
}

}  // namespace

void launch(const NormForward& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    using T = decltype(value);
    start(args.mean ? norm_forward<T, true> : norm_forward<T, false>, args.rows, kThreads, stream,
          args);
  });
}

void launch(const NormBackward& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    using T = decltype(value);
    start(args.mean ? norm_backward<T, true> : norm_backward<T, false>, args.blocks, kThreads,
          stream, args);
  });
}

}  // namespace hone::kernels
