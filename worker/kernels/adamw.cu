// The gradient's norm, and then everything else in an update in one pass: unscaling, clipping,
// AdamW, the half-precision copy and clearing the gradient. What depends on the norm is read from
// device memory, so the host never waits for it. The 8-bit form also decodes and encodes the
// moments.
#include <cmath>

#include "worker/kernels/device.cuh"

namespace hone::kernels {
namespace {

__global__ void __launch_bounds__(kThreads) sum_of_squares(SumOfSquares args) {
  double total = 0;
  const Index stride = Index{gridDim.x} * kThreads * kPack;
  for (Index offset = thread_index() * kPack; offset < args.count; offset += stride) {
    const Values<> values = load<float>(args.values, offset);
    float squares = 0;
    for (int i = 0; i < kPack; ++i) squares += values[i] * values[i];
    total += squares;
  }
  total = reduce_block(total);
  if (threadIdx.x == 0) write(args.parts + blockIdx.x, total);
}

// A beta near 1 loses its meaning in fp32, so these two forms of it are made in fp64 on the host.
struct Beta {
  float complement;
  float logarithm;

  explicit Beta(double beta)
      : complement(static_cast<float>(1 - beta)), logarithm(static_cast<float>(std::log(beta))) {}
  __device__ float correction(float number) const { return -expm1f(number * logarithm); }
};

template <class Args>
struct Update {
  Args args;
  Beta first;
  Beta second;

  explicit Update(const Args& given) : args(given), first(given.beta1), second(given.beta2) {}

  // Takes and clears a gradient.
  template <int N>
  __device__ Values<N> take_gradient(Index offset) const {
    const Values<N> gradient = load<float, N>(args.gradient, offset);
    store<float>(args.gradient, offset, Values<N>{});
    return gradient;
  }

  // Advances the moments, and moves the weights by them.
  template <class T, int N>
  __device__ void apply(Index offset, const Values<N>& gradient, Values<N>& mean,
                        Values<N>& mean_square) const {
    const float rate = read(args.rate);
    const float number = read(args.number);
    const float multiplier = 1 / read(args.divisor);
    const float decay = rate * args.weight_decay;
    const float step = rate / first.correction(number);
    const float spread = rsqrtf(second.correction(number));
    Values<N> weight = load<float, N>(args.master, offset);
    for (int i = 0; i < N; ++i) {
      const float g = gradient[i] * multiplier;
      mean[i] += first.complement * (g - mean[i]);
      mean_square[i] += second.complement * (g * g - mean_square[i]);
      weight[i] -=
          decay * weight[i] + step * mean[i] / (sqrtf(mean_square[i]) * spread + args.epsilon);
    }
    store<float>(args.master, offset, weight);
    if (args.working) store<T>(args.working, offset, weight);
  }
};

// Four values make a warp's accesses to the five fp32 arrays contiguous.
constexpr int kPerThread = 4;

template <class T>
__global__ void __launch_bounds__(kThreads) adamw(Update<AdamW> update) {
  constexpr int N = kPerThread;
  const AdamW& args = update.args;
  const Index offset = thread_index() * N;
  if (offset >= args.count) return;
  const Values<N> gradient = update.take_gradient<N>(offset);
  if (read(args.skip) != 0) return;
  Values<N> mean = load<float, N>(args.mean, offset);
  Values<N> mean_square = load<float, N>(args.mean_square, offset);
  update.apply<T>(offset, gradient, mean, mean_square);
  store<float>(args.mean, offset, mean);
  store<float>(args.mean_square, offset, mean_square);
}

using Codes = Stored<std::uint8_t, kPack>;
static_assert(kWarp * kPack == kCodeGroup && kThreads == 256,
              "a warp takes a group, and a thread a table's entry");

__device__ Values<> decode(const AdamW8Bit::Moment& moment, const float* table, Index offset) {
  const Codes codes = read(reinterpret_cast<const Codes*>(moment.codes + offset));
  const float scale = read(moment.scales + offset / kCodeGroup);
  Values<> values;
  for (int i = 0; i < kPack; ++i) values[i] = table[codes.at[i]] * scale;
  return values;
}

// The whole warp must call it.
__device__ void encode(const AdamW8Bit::Moment& moment, const float* table, Index offset,
                       const Values<>& values) {
  float largest = 0;
  for (int i = 0; i < kPack; ++i) largest = fmaxf(largest, fabsf(values[i]));
  largest = reduce_lanes(largest, 1, kWarp, Max());
  const float inverse = 1 / fmaxf(largest, 1e-38F);
  Codes codes;
  for (int i = 0; i < kPack; ++i) {
    int code = 0;
    for (int step = 128; step > 0; step /= 2) {
      if (2 * (values[i] * inverse) > table[code + step - 1] + table[code + step]) code += step;
    }
    codes.at[i] = code;
  }
  write(reinterpret_cast<Codes*>(moment.codes + offset), codes);
  if (threadIdx.x % kWarp == 0) write(moment.scales + offset / kCodeGroup, largest);
}

template <class T>
__global__ void __launch_bounds__(kThreads) adamw_8bit(Update<AdamW8Bit> update) {
  __shared__ float first_table[kThreads];
  __shared__ float second_table[kThreads];
  const AdamW8Bit& args = update.args;
  first_table[threadIdx.x] = read(args.first.table + threadIdx.x);
  second_table[threadIdx.x] = read(args.second.table + threadIdx.x);
  __syncthreads();

  const Index offset = thread_index() * kPack;
  if (offset / kCodeGroup * kCodeGroup >= args.count) return;
  // The last group may be short, and its idle lanes still join the search for its scale.
  const bool is_idle = offset >= args.count;
  const Values<> gradient = is_idle ? Values<>{} : update.take_gradient<kPack>(offset);
  if (read(args.skip) != 0) return;
  Values<> mean{};
  Values<> mean_square{};
  if (!is_idle) {
    mean = decode(args.first, first_table, offset);
    mean_square = decode(args.second, second_table, offset);
    update.apply<T>(offset, gradient, mean, mean_square);
  }
  encode(args.first, first_table, offset, mean);
  encode(args.second, second_table, offset, mean_square);
}

}  // namespace

void launch(const SumOfSquares& args, Stream stream) {
  start(sum_of_squares, args.blocks, kThreads, stream, args);
}

void launch(const AdamW& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    start(adamw<decltype(value)>, blocks_for(args.count / kPerThread), kThreads, stream,
          Update(args));
  });
}

void launch(const AdamW8Bit& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    start(adamw_8bit<decltype(value)>, blocks_for(args.count / kPack), kThreads, stream,
          Update(args));
  });
}

}  // namespace hone::kernels
