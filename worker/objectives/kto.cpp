// Kahneman-Tversky optimisation: a good answer is to gain on the reference, and a bad one to lose,
// beyond what the model has gained on answers to other prompts.
#include "common/spec/methods.h"
#include "worker/objectives/answer_figures.h"

namespace hone::train {
namespace {

// Each prompt of a step with the answer of the row before it, and the first with the last's.
class Mismatched {
 public:
  // With `after_own`, each is the second side of a pair with the example itself, whose prompt it
  // can then share.
  Mismatched(Examples step, std::int64_t max_length, bool after_own) : rows_(step.size()) {
    const auto prompt_size = [](const data::Example& example) {
      return std::ranges::find_if(example.labels, [](int label) { return label >= 0; }) -
             example.labels.begin();
    };
    for (const data::Example& own : step) {
      const auto before = [&](std::size_t count) {
        return step[(own.index + 2 * step.size() - count) % step.size()];
      };
      // The two sides of a pair have one prompt.
      const data::Example other = before(before(1).place == own.place ? 2 : 1);
      const Ids answer = other.ids.subspan(prompt_size(other));
      data::TokenizedRow mixed{{own.ids.begin(), own.ids.begin() + prompt_size(own)},
                               std::vector(prompt_size(own), data::kNoLabel)};
      for (const std::int32_t id :
           answer.first(std::min(std::ssize(answer), max_length - prompt_size(own)))) {
        mixed.ids.push_back(id);
        mixed.labels.push_back(id);
      }
      data::TokenizedRow& row = rows_[own.index] = mixed;
      if (after_own) {
        row = {{own.ids.begin(), own.ids.end()}, {own.labels.begin(), own.labels.end()}};
        row.add_second_side(mixed);
      }
      examples_.push_back({own.place, row.ids, row.labels, own.index});
    }
  }

  Examples examples() const { return examples_; }

 private:
  std::vector<data::TokenizedRow> rows_;
  std::vector<data::Example> examples_;
};

class Kto final : public Objective {
 public:
  Kto(const v1::JobSpec& spec, Reference& reference, std::int64_t max_length)
      : spec_(spec),
        reference_(reference),
        max_length_(max_length),
        estimates_kl_(spec::loss_terms(spec).front().first == "kto") {}

  void foresee(Examples step, const arch::Layout& layout) const override {
    reference_.keep(
        estimates_kl_ ? Mismatched(step, max_length_, /*after_own=*/true).examples() : step,
        layout);
  }

  Tensor prepare(Examples step, const arch::Layout& layout) const override {
    const Engine& engine = reference_.engine();
    const Tensor reference = reference_.log_probs(
        estimates_kl_ ? Mismatched(step, max_length_, /*after_own=*/true).examples() : step,
        layout);
    Tensor kl = reference.new_zeros({});
    if (estimates_kl_) {
      const Tensor policy =
          score(engine, Mismatched(step, max_length_, /*after_own=*/false).examples(), layout);
      kl = (policy.select(1, 0) - reference.select(1, 1)).mean().clamp_min(0);
    }
    std::vector<float> verdicts;
    for (const data::Example& example : step) verdicts.push_back(example.values.front());
    return at::cat(
        {reference.narrow(1, 0, 1), answer_lengths(step, engine.model.device()),
         send_table(verdicts, 1, engine.model.device()), kl.expand({std::ssize(step), 1})},
        1);
  }

  Loss loss(Outputs& outputs, const Tensor& given) const override {
    const Outputs::LogProbs answers = outputs.log_probs();
    const Tensor log_ratios = answers.sums - given.select(1, kReference);
    const Tensor gain = spec_.beta() * (log_ratios - given.select(1, kKl));
    const Tensor losses =
        at::where(given.select(1, kIsGood) > 0, spec_.desirable_weight() * at::sigmoid(-gain),
                  spec_.undesirable_weight() * at::sigmoid(gain));
    return {losses.sum(), at::cat({given, figures_of_answers(answers, spec_.beta() * log_ratios,
                                                             given.select(1, kAnswerLength))},
                                  1)};
  }

  std::int64_t figure_count() const override { return std::int64_t{kGivens} + kAnswerFigures; }

  Metrics metrics(const Tensor& figures, bool /*is_evaluation*/) const override {
    const Tensor is_good = figures.select(1, kIsGood) > 0;
    const Tensor answers = figures.slice(1, kGivens);
    Metrics metrics = metrics_of_answers(answers.index({is_good}), answers.index({~is_good}));
    metrics["kl"] = figures[0][kKl].item<double>();
    return metrics;
  }

 private:
  // The columns of what is given, with which the figures begin.
  enum Given { kReference, kAnswerLength, kIsGood, kKl, kGivens };

  const v1::JobSpec& spec_;
  Reference& reference_;
  std::int64_t max_length_;
  bool estimates_kl_;
};

}  // namespace

std::unique_ptr<Objective> make_kto(const v1::JobSpec& spec, Reference& reference,
                                    std::int64_t max_length) {
  return std::make_unique<Kto>(spec, reference, max_length);
}

}  // namespace hone::train
