// A block samples a row. It finds the limits of top-k and top-p by bisection among the row's own
// values, which takes about a dozen passes through the cache, and no sort.
#include <cfloat>

#include "worker/kernels/device.cuh"
#include "worker/kernels/sampling.h"

namespace hone::kernels {
namespace {

constexpr int kSamplingThreads = 1024;

struct LogitRow {
  const float* logits;
  int size;

  template <class Visit>
  __device__ void for_own(const Visit& visit) const {
    for (int token = static_cast<int>(threadIdx.x); token < size; token += kSamplingThreads)
      visit(token, read(logits + token));
  }

  // The highest logit, from `low` to `high`, from which up the weights come to `target`.
  template <class Weigh>
  __device__ float floor_for(float target, float low, float high, const Weigh& weigh) const {
    while (low < high) {
      const float half = low / 2 + high / 2;
      const float middle = half > low ? half : high;
      float sum = 0;
      float lowest_above = FLT_MAX;
      float highest_below = -FLT_MAX;
      for_own([&](int /*token*/, float logit) {
        if (logit >= middle) {
          sum += weigh(logit);
          lowest_above = fminf(lowest_above, logit);
        } else {
          highest_below = fmaxf(highest_below, logit);
        }
      });
      if (reduce_block(sum) >= target) {
        low = -reduce_block(-lowest_above, Max());
      } else {
        high = reduce_block(highest_below, Max());
      }
    }
    return low;
  }
};

__global__ void __launch_bounds__(kSamplingThreads, 1) sample(Sampling args) {
  const LogitRow row{args.logits + Index{blockIdx.x} * args.vocabulary, args.vocabulary};
  const SamplingRule rule = read(args.rules + blockIdx.x);
  float peak = -FLT_MAX;
  row.for_own(
      [&](int /*token*/, float logit) { peak = fmaxf(peak, logit <= FLT_MAX ? logit : INFINITY); });
  peak = reduce_block(peak, Max());

  const bool draws = rule.temperature > 0 && fabsf(peak) < FLT_MAX;
  const auto weigh = [&](float logit) { return __expf((logit - peak) / rule.temperature); };
  float floor = draws ? -FLT_MAX : peak;
  if (draws && rule.top_k > 0)
    floor = row.floor_for(static_cast<float>(rule.top_k), floor, peak, [](float) { return 1.0F; });
  if (draws && rule.top_p < 1) {
    float mass = 0;
    row.for_own([&](int /*token*/, float logit) { mass += logit >= floor ? weigh(logit) : 0; });
    floor = row.floor_for(rule.top_p * reduce_block(mass), floor, peak, weigh);
  }
  if (draws && rule.min_p > 0) floor = fmaxf(floor, peak + rule.temperature * logf(rule.min_p));

  float best = -1;
  int winner = 0;
  row.for_own([&](int token, float logit) {
    if (logit < floor) return;
    const std::uint32_t bits = scramble(rule.key ^ scramble(token));
    const float pace =
        draws ? weigh(logit) / -log1pf((static_cast<float>(bits) + 0.5F) * -0x1p-32F) : 1;
    if (pace <= best) return;
    best = pace;
    winner = token;
  });
  // A float holds the number of any token exactly.
  const bool leads = best == reduce_block(best, Max());
  const float first = -reduce_block(leads ? -static_cast<float>(winner) : -FLT_MAX, Max());
  if (threadIdx.x == 0)
    write(args.tokens + blockIdx.x, fabsf(peak) < FLT_MAX ? static_cast<int>(first) : -1);
}

}  // namespace

void launch(const Sampling& args, Stream stream) {
  start(sample, args.rows, kSamplingThreads, stream, args);
}

}  // namespace hone::kernels
