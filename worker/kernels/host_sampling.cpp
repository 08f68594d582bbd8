// The steps of sampling.cu, a pack at a time.
#include <cfloat>

#include "worker/kernels/host_generation.h"
#include "worker/kernels/lanes.h"

namespace hone::kernels::host {
namespace {

constexpr float kInfinity = __builtin_inff();

class RowSampler {
 public:
  RowSampler(const Sampling& args, Index row)
      : logits_(args.logits + row * args.vocabulary),
        size_(args.vocabulary),
        rule_(args.rules[row]) {
    Lanes peaks = Lanes{} - FLT_MAX;
    for_each_pack([&](int /*first*/, Lanes logits) {
      peaks = logits <= peaks ? peaks : logits <= FLT_MAX ? logits : Lanes{} + kInfinity;
    });
    peak_ = largest_of(peaks);
  }

  int sample() const {
    if (__builtin_fabsf(peak_) >= FLT_MAX) return -1;
    if (rule_.temperature > 0) return race(find_floor());
    int token = 0;
    while (logits_[token] < peak_) ++token;
    return token;
  }

 private:
  // The last pack is filled up with minus infinity.
  template <class Visit>
  void for_each_pack(const Visit& visit) const {
    int first = 0;
    for (; first + kPack <= size_; first += kPack) visit(first, load<float>(logits_, first));
    if (first == size_) return;
    visit(first, kLaneNumbers < size_ - first ? load<float>(logits_, first, size_ - first)
                                              : Lanes{} - kInfinity);
  }

  Lanes weigh(Lanes logits) const { return exp_of((logits - peak_) / rule_.temperature); }

  // The highest logit, from `low` on, from which up the weights come to `target`.
  template <class Weigh>
  float floor_for(float target, float low, const Weigh& weight_of) const {
    for (float high = peak_; low < high;) {
      const float half = low / 2 + high / 2;
      const float middle = half > low ? half : high;
      Lanes sum{};
      Lanes lowest_above = Lanes{} + FLT_MAX;
      Lanes highest_below = Lanes{} - FLT_MAX;
      for_each_pack([&](int /*first*/, Lanes logits) {
        sum += logits >= middle ? weight_of(logits) : Lanes{};
        lowest_above = (logits >= middle) & (logits < lowest_above) ? logits : lowest_above;
        highest_below = (logits < middle) & (logits > highest_below) ? logits : highest_below;
      });
      if (sum_of(sum) >= target) {
        low = -largest_of(-lowest_above);
      } else {
        high = largest_of(highest_below);
      }
    }
    return low;
  }

  float find_floor() const {
    float floor = -FLT_MAX;
    if (rule_.top_k > 0)
      floor = floor_for(static_cast<float>(rule_.top_k), floor, [](Lanes) { return Lanes{} + 1; });
    if (rule_.top_p < 1) {
      Lanes mass{};
      for_each_pack(
          [&](int /*first*/, Lanes logits) { mass += logits >= floor ? weigh(logits) : Lanes{}; });
      floor =
          floor_for(rule_.top_p * sum_of(mass), floor, [&](Lanes logits) { return weigh(logits); });
    }
    return __builtin_fmaxf(floor, peak_ + rule_.temperature * __builtin_logf(rule_.min_p));
  }

  // -log(1 - draw) is at least the draw, which rules nearly every token out without a logarithm.
  int race(float floor) const {
    float best = -1;
    int winner = 0;
    for_each_pack([&](int first, Lanes logits) {
      const Bits bits = scramble(scramble(__builtin_bit_cast(Bits, kLaneNumbers + first)) ^
                                 static_cast<std::uint32_t>(rule_.key));
      const Lanes draws = (__builtin_convertvector(bits, Lanes) + 0.5F) * 0x1p-32F;
      const Lanes weights = weigh(logits);
      const Lanes leads = logits >= floor ? weights - best * draws : Lanes{};
      if (sum_of(leads > 0 ? leads : Lanes{}) == 0) return;
      for (int lane = 0; lane < kPack; ++lane) {
        const float pace = leads[lane] > 0 ? weights[lane] / -__builtin_log1pf(-draws[lane]) : -1;
        if (pace <= best) continue;
        best = pace;
        winner = first + lane;
      }
    });
    return winner;
  }

  const float* logits_;
  int size_;
  SamplingRule rule_;
  float peak_;
};

}  // namespace

[[gnu::flatten]] void run(const Sampling& args, Items items) {
  for (Index row = items.begin; row < items.end; ++row)
    args.tokens[row] = RowSampler(args, row).sample();
}

}  // namespace hone::kernels::host
