// A classifier with one label or several, or a regression, with transformers' loss for each.
#include "worker/objectives/objective.h"

namespace hone::train {
namespace {

using enum arch::ScoreHead::Problem;

// With one label, the figures are the class that was predicted and the right one. With several,
// they are how many were predicted, how many are right, and how many are both.
Metrics measure_classes(const Tensor& figures, std::int64_t classes) {
  const Tensor predicted = figures.select(1, 0).to(at::kLong);
  const Tensor right = figures.select(1, 1).to(at::kLong);
  const Tensor hits = predicted.eq(right).to(at::kDouble);
  const Tensor mentions = predicted.bincount({}, classes) + right.bincount({}, classes);
  const Tensor f1 = 2 * right.bincount(hits, classes) / mentions.clamp_min(1);
  // Of two classes the second is the one to find, and several count alike if they occur at all.
  return {{"accuracy", hits.mean().item<double>()},
          {"f1", (classes == 2 ? f1[1] : f1.sum() / mentions.count_nonzero()).item<double>()}};
}

Metrics measure_sets(const Tensor& figures) {
  const Tensor mentions = figures.select(1, 0) + figures.select(1, 1);
  const Tensor hits = 2 * figures.select(1, 2);
  return {{"accuracy", hits.eq(mentions).to(at::kDouble).mean().item<double>()},
          {"f1", (hits.sum() / mentions.sum().clamp_min(1)).item<double>()}};
}

class Classify final : public Objective {
 public:
  Classify(const v1::JobSpec& spec, const Engine& engine)
      : device_(engine.model.device()),
        problem_(engine.model.architecture().score_head->problem),
        classes_(engine.model.architecture().head_outputs()),
        smoothing_(spec.label_smoothing_factor()) {}

  // An example's values are its number, or the numbers of its classes. -1 fills up the rows.
  Tensor prepare(Examples step, const arch::Layout& /*layout*/) const override {
    std::size_t most = 1;
    for (const data::Example& example : step) most = std::max(most, example.values.size());
    std::vector<float> values(step.size() * most, -1);
    for (const data::Example& example : step)
      std::ranges::copy(example.values, &values[example.index * most]);
    return send_table(values, static_cast<std::int64_t>(most), device_);
  }

  Loss loss(Outputs& outputs, const Tensor& values) const override {
    const Tensor scores = outputs.scores();
    if (problem_ == kRegression) {
      const Tensor errors = (scores - values).square();
      return {errors.sum(), errors};
    }
    const Tensor targets = scores.new_zeros({scores.size(0), classes_ + 1})
                               .scatter_(1, (values + 1).to(at::kLong), 1)
                               .slice(1, 1);
    if (problem_ == kSingleLabel) {
      const Tensor smoothed =
          targets * (1 - smoothing_) + smoothing_ / static_cast<double>(classes_);
      return {-(smoothed * scores.log_softmax(1)).sum(),
              at::cat({scores.argmax(1, true).to(at::kFloat), values}, 1)};
    }
    const Tensor predicted = scores.gt(0).to(at::kFloat);
    return {-at::log_sigmoid((2 * targets - 1) * scores).mean(1).sum(),
            at::stack({predicted, targets, predicted * targets}, 1).sum(2)};
  }

  std::int64_t figure_count() const override {
    return problem_ == kRegression ? 1 : problem_ == kSingleLabel ? 2 : 3;
  }

  // Trainer measures these only in evaluations.
  Metrics metrics(const Tensor& figures, bool is_evaluation) const override {
    if (!is_evaluation) return {};
    if (problem_ == kRegression) return {{"mse", figures.mean().item<double>()}};
    return problem_ == kSingleLabel ? measure_classes(figures, classes_) : measure_sets(figures);
  }

 private:
  at::Device device_;
  arch::ScoreHead::Problem problem_;
  std::int64_t classes_;
  double smoothing_;
};

}  // namespace

std::unique_ptr<Objective> make_classify(const v1::JobSpec& spec, const Engine& engine) {
  return std::make_unique<Classify>(spec, engine);
}

}  // namespace hone::train
