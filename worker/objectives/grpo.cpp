// Group relative policy optimisation: an answer is to become likelier by as much as it was better
// than the others to its prompt.
#include "common/spec/methods.h"
#include "worker/objectives/answer_values.h"
#include "worker/objectives/objective.h"

namespace hone::train {
namespace {

class Grpo final : public Objective {
 public:
  Grpo(const v1::JobSpec& spec, const Engine& engine)
      : spec_(spec),
        device_(engine.model.device()),
        type_(spec::loss_terms(spec).front().first),
        is_by_sequence_(spec.importance_sampling_level() == "sequence"),
        epsilon_high_(spec.has_epsilon_high() ? spec.epsilon_high() : spec.epsilon()) {}

  // [answers, planes, width], with zeros after each answer's tokens.
  Tensor prepare(Examples step, const arch::Layout& /*layout*/) const override {
    std::int64_t width = 1;
    std::int64_t planes = kLogProbPlanes + (spec_.beta() > 0 ? 1 : 0);
    for (const data::Example& answer : step) {
      const std::int64_t length = data::count_learnt(answer.labels);
      width = std::max(width, length);
      if (length > 0)
        planes = kLogProbPlanes + (std::ssize(answer.values) - kAnswerValues) / length;
    }
    std::vector<float> table(step.size() * planes * width);
    for (auto row = table.begin(); const data::Example& answer : step) {
      const std::int64_t length = data::count_learnt(answer.labels);
      std::fill_n(row + kMaskPlane * width, length, 1);
      std::fill_n(row + kAdvantagePlane * width, length, answer.values[kAdvantage]);
      for (std::int64_t plane = kLogProbPlanes; plane < planes; ++plane)
        std::ranges::copy(
            answer.values.subspan(kAnswerValues + (plane - kLogProbPlanes) * length, length),
            row + plane * width);
      row += planes * width;
    }
    return send_table(table, planes * width, device_).view({-1, planes, width});
  }

  double divisor(Examples step) const override {
    const auto answers = static_cast<double>(step.size());
    if (type_ == "grpo") return answers;
    if (type_ == "dr_grpo") return answers * static_cast<double>(spec_.max_completion_length());
    return std::max(
        type_ == "bnpo" ? count_labels(step) : answers * step.front().values[kMeanLength], 1.0);
  }

  Loss loss(Outputs& outputs, const Tensor& given) const override {
    const auto [log_probs, entropy] = outputs.token_log_probs(given.size(2), spec_.temperature());
    const Tensor mask = given.select(1, kMaskPlane);
    const Tensor advantages = given.select(1, kAdvantagePlane);
    const Tensor lengths = mask.sum(1, true).clamp_min(1);
    const bool has_changed = given.size(1) > kLogProbPlanes + (spec_.beta() > 0 ? 1 : 0);
    const Tensor log_ratios = log_probs - (has_changed ? given.select(1, -1) : log_probs.detach());
    Tensor ratios = (is_by_sequence_ ? log_ratios.sum(1, true) / lengths : log_ratios).exp();

    Tensor losses;
    if (type_ == "cispo") {
      losses = -ratios.clamp_max(epsilon_high_).detach() * advantages * log_probs;
    } else {
      const Tensor clipped = ratios.clamp(1 - spec_.epsilon(), 1 + epsilon_high_);
      if (spec_.has_delta()) ratios = ratios.clamp_max(spec_.delta());
      losses = -at::minimum(ratios * advantages, clipped * advantages);
    }
    Tensor kl = at::zeros_like(mask);
    if (spec_.beta() > 0) {
      const Tensor lead = given.select(1, kLogProbPlanes) - log_probs;
      kl = lead.expm1() - lead;
      if (spec_.use_bias_correction_kl()) kl = kl * log_ratios.exp();
      losses = losses + spec_.beta() * kl;
    }
    const Tensor is_low = (ratios < 1 - spec_.epsilon()) & (advantages < 0);
    const Tensor is_high = (ratios > (type_ == "cispo" ? 0 : 1) + epsilon_high_) & (advantages > 0);
    return {
        (type_ == "grpo" ? losses / lengths : losses).sum(),
        at::stack({mask, entropy, kl.detach(), is_low.to(at::kFloat), is_high.to(at::kFloat)}, 1)
            .sum(2)};
  }

  std::int64_t figure_count() const override { return kFigures; }

  Metrics metrics(const Tensor& figures, bool /*is_evaluation*/) const override {
    const Tensor totals = figures.sum(0);
    const auto mean = [&](Figure figure) {
      return (totals[figure] / totals[kTokens].clamp_min(1)).item<double>();
    };
    // A ratio of a whole answer counts once.
    const Tensor shares = figures / figures.narrow(1, kTokens, 1).clamp_min(1);
    const auto share = [&](Figure figure) {
      return is_by_sequence_ ? shares.select(1, figure).mean().item<double>() : mean(figure);
    };
    Metrics metrics = {{"entropy", mean(kEntropySum)}};
    if (spec_.beta() > 0) metrics["kl"] = mean(kKlSum);
    if (type_ == "cispo") {
      metrics["cispo_clip_ratio"] = share(kClippedHigh);
      return metrics;
    }
    metrics["clip_ratio/low_mean"] = share(kClippedLow);
    metrics["clip_ratio/high_mean"] = share(kClippedHigh);
    metrics["clip_ratio/region_mean"] = share(kClippedLow) + share(kClippedHigh);
    metrics["clip_ratio/low_min"] = shares.select(1, kClippedLow).min().item<double>();
    metrics["clip_ratio/high_max"] = shares.select(1, kClippedHigh).max().item<double>();
    return metrics;
  }

 private:
  enum Plane { kMaskPlane, kAdvantagePlane, kLogProbPlanes };
  // Sums over an answer's tokens.
  enum Figure { kTokens, kEntropySum, kKlSum, kClippedLow, kClippedHigh, kFigures };

  const v1::JobSpec& spec_;
  at::Device device_;
  std::string type_;
  bool is_by_sequence_;
  double epsilon_high_;
};

}  // namespace

std::unique_ptr<Objective> make_grpo(const v1::JobSpec& spec, const Engine& engine) {
  return std::make_unique<Grpo>(spec, engine);
}

}  // namespace hone::train
