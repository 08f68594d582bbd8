#include "worker/self_test/generation_cases.h"

#include <numeric>

#include "worker/ops/divergence.h"
#include "worker/ops/paged_attention.h"
#include "worker/ops/product.h"
#include "worker/ops/sampling.h"

namespace hone::self_test {
namespace {

// The second form's weight has a margin, and outputs that fill no panel.
Operation multiplying_few_rows(Trial& trial, Size size) {
  const Tensor x = trial.noise({(size.rows - 1) % ops::kMostThinRows + 1, size.width});
  const Tensor weight =
      trial.noise({size.width + size.form, size.width + 16L * size.form}, 1 / std::sqrt(size.width))
          .slice(1, 0, size.width);
  const Tensor bias = size.form > 0 ? trial.noise({weight.size(0)}) : Tensor();
  return [=, plan = trial.plan()] { return Tensors{ops::product(plan, x, weight.t(), 0.5, bias)}; };
}

// The second form has the widest heads and every option, and the third also a run of queries.
Operation attending_to_pages(Trial& trial, Size size) {
  const bool has_options = size.form > 0;
  const std::int64_t head_dim = std::min<std::int64_t>(size.width, size.form == 1 ? 512 : 128);
  const std::int64_t kv_heads = std::max<std::int64_t>(size.width / head_dim / 4, 2);
  const std::int64_t heads = (has_options ? 5 : 4) * kv_heads;
  const std::vector<std::int32_t> lengths = {1, static_cast<std::int32_t>(size.rows) + 40, 16, 17};
  // They all begin with the same pages, which lie backwards.
  std::vector<std::int32_t> pages(lengths[1] / ops::kPageTokens + 1);
  std::iota(pages.rbegin(), pages.rend(), 0);
  ops::PagedSequences sequences;
  for (const std::int32_t length : lengths) sequences.add(1, length, pages);
  if (size.form == 2) sequences.add(3, 20, pages);

  const auto cache = [&] {
    return trial.noise({std::ssize(pages) * ops::kPageTokens, kv_heads, head_dim});
  };
  const ops::Qkv qkv{trial.noise({size.form == 2 ? 7 : 4, heads, head_dim}), cache(), cache()};
  const ops::AttentionOptions options{
      .scale = 1 / std::sqrt(head_dim),
      .window = has_options ? 35 : 0,
      .soft_cap = has_options ? 2.0 : 0,
      .sinks = has_options ? &trial.frozen(trial.noise({1, heads})) : nullptr};
  return [=, plan = trial.plan()] {
    return Tensors{ops::paged_attention(plan, qkv, sequences, options)};
  };
}

// Each token counts as a row of its own, so that a wrong one is far off whatever its number.
Operation sampling_rows(Trial& trial, Size size) {
  const std::int64_t rows = std::min<std::int64_t>(size.rows, 64);
  const Tensor logits = trial.noise({rows, 3 * size.width + size.form}, 2).to(at::kFloat);
  constexpr std::array<ops::SamplingRule, 6> kRules = {
      {{0.7F, 9, 0.8F, 0.1F}, {1}, {0}, {2, 3}, {1.5F, 0, 0.3F}, {3, 0, 1, 0.5F}}};
  std::vector<ops::SamplingRule> rules;
  for (std::int32_t row = 0; row < rows; ++row)
    rules.emplace_back(kRules.at(row % kRules.size())).key = row * 7919 - 100'000;
  return [=, plan = trial.plan()] {
    const Tensor tokens = ops::sample(plan, logits, rules);
    return Tensors{
        tokens.unsqueeze(1).eq(at::arange(logits.size(1), tokens.options())).to(at::kFloat)};
  };
}

Operation distilling(Trial& trial, Size size) {
  constexpr std::array<ops::DivergenceOptions, 3> kForms = {{{1}, {0, 2, 3, 0}, {0.3, 0.7, 0, 3}}};
  const std::array shape = {size.rows, 4 * size.width + size.form / 2};
  const Tensor student = trial.noise(shape, 2);
  const Tensor teacher = trial.noise(shape, 2);
  const Tensor scale = trial.noise({1}, 1, at::kFloat).abs().add(64).squeeze(0);
  const Tensor row_scales = size.form > 0 ? trial.noise({size.rows}, 1, at::kFloat) : Tensor();
  return [=, plan = trial.plan()] {
    Tensors results =
        ops::divergence_(plan, student, teacher, kForms.at(size.form), scale, row_scales).unbind(1);
    results.push_back(student);
    return results;
  };
}

}  // namespace

Case thin_products_case() { return {multiplying_few_rows, 2}; }
Case paged_attention_case() { return {attending_to_pages, 3}; }
Case sampling_case() { return {sampling_rows, 2}; }
Case divergence_case() { return {distilling, 3}; }

}  // namespace hone::self_test
