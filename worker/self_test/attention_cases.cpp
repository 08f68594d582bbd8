#include "worker/self_test/attention_cases.h"

#include "worker/ops/attention.h"

namespace hone::self_test {
namespace {

struct AttentionForm {
  // Otherwise the lengths are equal and round.
  bool ragged = true;
  bool causal = true;
  std::int64_t window = 0;
  double soft_cap = 0;
  bool has_sinks = false;
  // A head has the whole width, up to this.
  std::int64_t widest_head = 128;
  bool shares_prefixes = false;
};

constexpr AttentionForm kRound{.ragged = false};
constexpr AttentionForm kRagged;
constexpr AttentionForm kUnmasked{.causal = false};
constexpr AttentionForm kWindowed{.window = 5};
constexpr AttentionForm kWithSinks{.window = 70, .has_sinks = true};
// The tiled kernel divides so wide a head among blocks.
constexpr AttentionForm kCapped{.window = 20, .soft_cap = 2, .has_sinks = true, .widest_head = 272};
constexpr AttentionForm kTwoSided{.causal = false, .window = 9};
constexpr AttentionForm kTree{.shares_prefixes = true};
constexpr AttentionForm kCappedTree{.window = 20, .soft_cap = 2, .shares_prefixes = true};

Operation attending(Trial& trial, Size size, const AttentionForm& form) {
  const std::int64_t round = std::clamp<std::int64_t>(size.rows / 64 * 64, 64, 2048);
  const std::vector lengths =
      form.ragged ? std::vector<std::int64_t>{1, size.rows + 128, 2, 17}
                  : std::vector(std::max<std::int64_t>(size.rows / round, 2), round);
  const Tensor bounds =
      at::constant_pad_nd(at::tensor(lengths).cumsum(0), {1, 0}).to(at::kInt).to(trial.device());
  ops::Sequences sequences{lengths, lengths, bounds, bounds};
  if (form.shares_prefixes) {
    // The third sequence leaves the second near its end, and the fourth leaves it half way.
    sequences.key_lengths[2] += lengths[1] - 3;
    sequences.key_lengths[3] += lengths[1] / 2;
    sequences.share_prefixes(trial.device());
  }
  const std::int64_t head_dim = std::min<std::int64_t>(size.width, form.widest_head);
  const std::int64_t kv_heads = std::max<std::int64_t>(size.width / head_dim / 4, 1);
  const std::int64_t heads = (size.width > head_dim ? 4 : 3) * kv_heads;
  const auto input = [&](std::int64_t count) {
    return trial.input({c10::sum_integers(lengths), count, head_dim});
  };
  const ops::Qkv qkv{input(heads), input(kv_heads), input(kv_heads)};
  const ops::AttentionOptions options{
      .scale = 1 / std::sqrt(head_dim),
      .window = form.window,
      .causal = form.causal,
      .soft_cap = form.soft_cap,
      .sinks = form.has_sinks ? &trial.weight({1, heads}) : nullptr};
  return [=, &trial] {
    return trial.backward({ops::attention(trial.plan(), qkv, sequences, options, {})});
  };
}

template <const AttentionForm&... kForms>
Case attending_in() {
  return {[](Trial& trial, Size size) {
            return attending(trial, size, std::array{kForms...}.at(size.form));
          },
          sizeof...(kForms)};
}

}  // namespace

Case attention_case(Kernel kernel) {
  if (kernel == Kernel::kCudnnAttention) return attending_in<kRound>();
  if (kernel == Kernel::kEfficientAttention) return attending_in<kRound, kRagged, kUnmasked>();
  if (kernel == Kernel::kFlashAttention)
    return attending_in<kRound, kRagged, kUnmasked, kWindowed, kWithSinks, kTwoSided, kTree>();
  if (kernel == Kernel::kTiledAttention)
    return attending_in<kRound, kCapped, kTwoSided, kCappedTree>();
  if (kernel == Kernel::kSharedPrefixes) return attending_in<kTree>();
  return attending_in<kRound, kRagged, kUnmasked, kWindowed, kCapped, kTwoSided, kCappedTree>();
}

}  // namespace hone::self_test
