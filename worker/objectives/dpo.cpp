// Direct preference optimisation: a pair's chosen answer is to gain more on the reference than its
// rejected one.
#include "common/spec/methods.h"
#include "worker/objectives/answer_figures.h"

namespace hone::train {
namespace {

// From [pairs, 2] to the chosen side less the rejected one.
Tensor lead_of(const Tensor& sides) { return sides.select(1, 0) - sides.select(1, 1); }

class Dpo final : public Objective {
 public:
  Dpo(const v1::JobSpec& spec, Reference& reference)
      : reference_(reference),
        terms_(spec::loss_terms(spec)),
        beta_(spec.beta()),
        flipped_(spec.label_smoothing()) {}

  void foresee(Examples step, const arch::Layout& layout) const override {
    reference_.keep(step, layout);
  }

  // For each side: the reference's score, the length, and the step's mean length.
  Tensor prepare(Examples step, const arch::Layout& layout) const override {
    const Tensor lengths = answer_lengths(step, reference_.engine().model.device());
    return at::stack(
        {reference_.log_probs(step, layout), lengths, lengths.mean(0).expand_as(lengths)}, 1);
  }

  Loss loss(Outputs& outputs, const Tensor& given) const override {
    const Outputs::LogProbs answers = outputs.log_probs();
    const Tensor log_probs = answers.sums.view({-1, 2});
    const Tensor log_ratios = log_probs - given.select(1, 0);
    const Tensor lengths = given.select(1, 1);
    ops::Tensors losses;
    for (const auto& [type, weight] : terms_) {
      losses.push_back(weight * (type == "sft" ? -(log_probs / given.select(1, 2)).select(1, 0)
                                               : loss_of_pairs(type, log_ratios, lengths)));
    }
    return {at::stack(losses).sum(),
            figures_of_answers(answers, beta_ * log_ratios, lengths).view({-1, figure_count()})};
  }

  std::int64_t figure_count() const override { return 2L * kAnswerFigures; }

  Metrics metrics(const Tensor& figures, bool /*is_evaluation*/) const override {
    const ops::Tensors sides = figures.chunk(2, 1);
    Metrics metrics = metrics_of_answers(sides[0], sides[1]);
    metrics["rewards/accuracies"] =
        (sides[0] > sides[1]).select(1, kReward).to(at::kDouble).mean().item<double>();
    const Tensor chosen = sides[0].sum(0);
    metrics["mean_token_accuracy"] = (chosen[kCorrect] / chosen[kLength]).item<double>();
    return metrics;
  }

 private:
  Tensor loss_of_pairs(const std::string& type, const Tensor& log_ratios,
                       const Tensor& lengths) const {
    using at::log_sigmoid;
    const Tensor margin = beta_ * lead_of(log_ratios);
    if (type == "sigmoid") return -log_sigmoid(margin);
    if (type == "hinge") return (1 - margin).relu();
    if (type == "ipo") return (lead_of(log_ratios / lengths) - 0.5 / beta_).square();
    if (type == "sigmoid_norm") return -log_sigmoid(beta_ * lead_of(log_ratios / lengths));
    if (type == "robust")
      return (flipped_ * log_sigmoid(-margin) - (1 - flipped_) * log_sigmoid(margin)) /
             (1 - 2 * flipped_);

    const Tensor chosen = beta_ * log_ratios.select(1, 0);
    const Tensor rejected = beta_ * log_ratios.select(1, 1);
    if (type == "apo_zero") return at::sigmoid(-chosen) + at::sigmoid(rejected);
    if (type == "apo_down") return at::sigmoid(chosen) + at::sigmoid(-margin);
    if (type == "bco_pair") return -log_sigmoid(chosen) - log_sigmoid(-rejected);
    if (type == "nca_pair")
      return -log_sigmoid(chosen) - (log_sigmoid(-chosen) + log_sigmoid(-rejected)) / 2;
    TORCH_CHECK(type == "sppo_hard", "DPO has no loss ", type);
    return ((chosen - 0.5).square() + (rejected + 0.5).square()) / (beta_ * beta_);
  }

  Reference& reference_;
  std::vector<std::pair<std::string, double>> terms_;
  double beta_;
  double flipped_;
};

}  // namespace

std::unique_ptr<Objective> make_dpo(const v1::JobSpec& spec, Reference& reference) {
  return std::make_unique<Dpo>(spec, reference);
}

}  // namespace hone::train
