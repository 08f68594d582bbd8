#include "worker/ops/sampling.h"

#include "worker/ops/dispatch.h"
#include "worker/ops/dropout.h"
#include "worker/ops/transfer.h"

namespace hone::ops {
namespace {

constexpr std::int64_t kRuleFields = sizeof(SamplingRule) / sizeof(std::int32_t);

// `sorts` is whether any rule has a top-k or a top-p.
Tensor sample_plain(const Tensor& logits, const Tensor& rules, bool sorts) {
  const Tensors whole = rules.split(1, 1);
  const Tensors real = rules.view(at::kFloat).split(1, 1);
  const Tensor& temperature = real[0];
  const Tensor peak = logits.amax(1, true);
  const auto weigh = [&](const Tensor& some) { return ((some - peak) / temperature).exp_(); };
  Tensor floor = peak + temperature * real[3].log();
  if (sorts) {
    const std::int64_t size = logits.size(1);
    const Tensor sorted = std::get<0>(logits.sort(1, /*descending=*/true));
    const Tensor top_k = whole[1].masked_fill(whole[1].eq(0), size).clamp_max(size).to(at::kLong);
    const Tensor by_count = sorted.gather(1, top_k - 1);
    const Tensor totals = (weigh(sorted) * sorted.ge(by_count)).cumsum(1);
    const Tensor short_of_p = totals.lt(real[2] * totals.slice(1, size - 1)).sum(1, true);
    const Tensor by_mass = sorted.gather(1, short_of_p.clamp_max(size - 1));
    floor = at::maximum(floor, at::where(real[2] < 1, by_mass, by_count));
  }
  const Tensor bits =
      scramble(whole[4].bitwise_xor(scramble(at::arange(logits.size(1), rules.options()))));
  const Tensor draws = (bits.to(at::kLong).bitwise_and_(UINT32_MAX).to(at::kFloat) + 0.5) * 0x1p-32;
  const Tensor paces = (weigh(logits) / -draws.neg().log1p()).masked_fill_(logits < floor, -1);
  const Tensor tokens = at::where(temperature > 0, paces, logits).argmax(1);
  return tokens.masked_fill(~peak.squeeze(1).isfinite(), -1).to(at::kInt);
}

}  // namespace

Tensor sample(const KernelPlan& plan, const Tensor& logits, std::span<const SamplingRule> rules) {
  const std::span fields(reinterpret_cast<const std::int32_t*>(rules.data()),
                         rules.size() * kRuleFields);
  const Tensor sent = send_together({fields}, logits.device()).front().view({-1, kRuleFields});
  if (plan.has(Kernel::kSampling)) {
    const Tensor rows = logits.contiguous();
    Tensor tokens = sent.new_empty({rows.size(0)});
    run_kernel(kernels::Sampling{rows.size(0), static_cast<int>(rows.size(1)), floats_of(rows),
                                 static_cast<const SamplingRule*>(sent.data_ptr()),
                                 tokens.data_ptr<std::int32_t>()},
               rows, rows.size(0));
    return tokens;
  }
  const bool sorts = std::ranges::any_of(
      rules, [](const SamplingRule& rule) { return rule.top_k > 0 || rule.top_p < 1; });
  const std::int64_t rows = std::max<std::int64_t>(plan.piece_values() / logits.size(1), 1);
  Tensors tokens;
  for (std::int64_t first = 0; first < logits.size(0); first += rows)
    tokens.push_back(sample_plain(logits.slice(0, first, first + rows),
                                  sent.slice(0, first, first + rows), sorts));
  return at::cat(tokens);
}

}  // namespace hone::ops
