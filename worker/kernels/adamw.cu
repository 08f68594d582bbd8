// The gradient's norm, and then everything else in an update in one pass: unscaling, clipping,
// AdamW, the half-precision copy and clearing the gradient. What depends on the norm is read from
// device memory, so the host never waits for it.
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
  if (threadIdx.x == 0) args.parts[blockIdx.x] = total;
}

// A beta near 1 loses its meaning in fp32, so these two forms of it are made in fp64 on the host.
struct Beta {
  float complement;
  float logarithm;

  explicit Beta(double beta)
      : complement(static_cast<float>(1 - beta)), logarithm(static_cast<float>(std::log(beta))) {}
  __device__ float correction(float number) const { return -expm1f(number * logarithm); }
};

struct Update : AdamW {
  Beta first;
  Beta second;
};

// Four values make a warp's accesses to the five fp32 arrays contiguous.
constexpr int kPerThread = 4;

template <class T>
__global__ void __launch_bounds__(kThreads) adamw(Update args) {
  constexpr int N = kPerThread;
  const Index offset = thread_index() * N;
  if (offset >= args.count) return;
  const Values<N> gradient = load<float, N>(args.gradient, offset);
  store<float>(args.gradient, offset, Values<N>{});
  if (*args.skip != 0) return;

  const float multiplier = 1 / *args.divisor;
  const float decay = *args.rate * args.weight_decay;
  const float step = *args.rate / args.first.correction(*args.number);
  const float spread = rsqrtf(args.second.correction(*args.number));
  Values<N> weight = load<float, N>(args.master, offset);
  Values<N> mean = load<float, N>(args.mean, offset);
  Values<N> mean_square = load<float, N>(args.mean_square, offset);
  for (int i = 0; i < N; ++i) {
    const float g = gradient[i] * multiplier;
    mean[i] += args.first.complement * (g - mean[i]);
    mean_square[i] += args.second.complement * (g * g - mean_square[i]);
    weight[i] -=
        decay * weight[i] + step * mean[i] / (sqrtf(mean_square[i]) * spread + args.epsilon);
  }
  store<float>(args.master, offset, weight);
  store<float>(args.mean, offset, mean);
  store<float>(args.mean_square, offset, mean_square);
  if (args.working) store<T>(args.working, offset, weight);
}

}  // namespace

void launch(const SumOfSquares& args, Stream stream) {
  start(sum_of_squares, args.blocks, kThreads, stream, args);
}

void launch(const AdamW& args, Stream stream) {
  const Update update{args, Beta(args.beta1), Beta(args.beta2)};
  with_type(args.element, [&](auto value) {
    start(adamw<decltype(value)>, blocks_for(args.count / kPerThread), kThreads, stream, update);
  });
}

}  // namespace hone::kernels
