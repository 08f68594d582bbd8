// Softmax, the loss and its gradient in one kernel that overwrites the logits, so that no fp32 copy
// of them ever exists. A block takes a row: one pass for the statistics, one for the gradient.
#include <cfloat>

#include "worker/kernels/device.cuh"

namespace hone::kernels {
namespace {

// Wide blocks keep few rows in flight, so that more of each is still cached for its second pass.
constexpr int kRowThreads = 1024;

struct CappedLogit {
  float value;
  float slope;  // With respect to the raw logit.
};

template <bool kCaps>
__device__ CappedLogit cap(const CrossEntropy& args, float raw) {
  if (!kCaps) return {raw, 1};
  const float squashed = tanhf(raw * (1 / args.soft_cap));
  return {args.soft_cap * squashed, 1 - squashed * squashed};
}

// N is kPack, or 1 for rows that are not aligned.
template <class T, int N, bool kCaps>
__global__ void __launch_bounds__(kRowThreads, 1) cross_entropy(CrossEntropy args) {
  const Index row = Index{blockIdx.x} * args.stride;
  const int label = read(args.labels + blockIdx.x);
  // Read before the barriers below, after which another thread may overwrite it.
  const float labelled = cap<kCaps>(args, load<T, 1>(args.logits, row + label)[0]).value;

  float own_peak = -FLT_MAX;
  float own_mass = 0;
  float own_total = 0;
  // The terms of the mass, each times its logit.
  float own_moment = 0;
  for (int column = threadIdx.x * N; column < args.vocabulary; column += kRowThreads * N) {
    Values<N> logits = load<T, N>(args.logits, row + column);
    float peak = own_peak;
    for (int i = 0; i < N; ++i) {
      const bool is_logit = column + i < args.vocabulary;
      logits[i] = cap<kCaps>(args, logits[i]).value;
      own_total += is_logit ? logits[i] : 0;
      if (!is_logit) logits[i] = -FLT_MAX;
      peak = fmaxf(peak, logits[i]);
    }
    const float shrinks = __expf(own_peak - peak);
    own_mass *= shrinks;
    own_moment *= shrinks;
    own_peak = peak;
    for (int i = 0; i < N; ++i) {
      const float term = __expf(logits[i] - peak);
      own_mass += term;
      own_moment += term * logits[i];
    }
  }
  const float peak = reduce_block(own_peak, Max{});
  const float mass = reduce_block(own_mass * __expf(own_peak - peak));
  const float on_label = 1 - args.smoothing;
  const float on_each = args.smoothing / args.vocabulary;
  const float smoothed = args.smoothing > 0 ? on_each * reduce_block(own_total) : 0;
  if (threadIdx.x == 0)
    write(args.losses + blockIdx.x, peak - on_label * labelled - smoothed + logf(mass));
  if (args.figures) {
    const float moment = reduce_block(own_moment * __expf(own_peak - peak));
    const float total = reduce_block(own_total);
    const float figure = threadIdx.x == 0   ? peak - moment / mass + logf(mass)
                         : threadIdx.x == 1 ? total / args.vocabulary
                                            : labelled >= peak;
    if (threadIdx.x < kLabelFigures)
      write(args.figures + Index{blockIdx.x} * kLabelFigures + threadIdx.x, figure);
  }
  if (!args.scale) return;

  const float scale = read(args.scale) * (args.row_scales ? read(args.row_scales + blockIdx.x) : 1);
  const float inverse_mass = 1 / mass;
  for (int column = threadIdx.x * N; column < args.vocabulary; column += kRowThreads * N) {
    Values<N> values = load<T, N>(args.logits, row + column);
    for (int i = 0; i < N; ++i) {
      const float target = on_each + (column + i == label ? on_label : 0);
      const CappedLogit logit = cap<kCaps>(args, values[i]);
      values[i] = (__expf(logit.value - peak) * inverse_mass - target) * logit.slope * scale;
    }
    store<T>(args.logits, row + column, values);
  }
}

template <class T, int N>
auto kernel_for(const CrossEntropy& args) {
  return args.soft_cap > 0 ? cross_entropy<T, N, true> : cross_entropy<T, N, false>;
}

}  // namespace

void launch(const CrossEntropy& args, Stream stream) {
  with_type(args.element, [&](auto value) {
    using T = decltype(value);
    start(args.stride % kPack == 0 ? kernel_for<T, kPack>(args) : kernel_for<T, 1>(args), args.rows,
          kRowThreads, stream, args);
  });
}

}  // namespace hone::kernels
