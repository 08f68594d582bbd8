#include "worker/objectives/objective.h"

namespace hone::train {
namespace {

class CrossEntropy : public Objective {
 public:
  explicit CrossEntropy(double label_smoothing) : label_smoothing_(label_smoothing) {}

  double divisor(Examples step) const override { return count_labels(step); }

  Loss loss(Outputs& outputs, const Tensor& /*given*/) const override {
    return {outputs.cross_entropy(label_smoothing_)};
  }

 protected:
  double label_smoothing_;
};

class MeasuredCrossEntropy final : public CrossEntropy {
 public:
  using CrossEntropy::CrossEntropy;

  Loss loss(Outputs& outputs, const Tensor& /*given*/) const override {
    const Outputs::Measures found = outputs.measure(label_smoothing_);
    return {found.loss,
            at::stack({found.labels, found.labels_hit, found.turns, found.turns_hit}, 1)};
  }

  std::int64_t figure_count() const override { return 4; }

  Metrics metrics(const Tensor& figures, bool /*is_evaluation*/) const override {
    const Tensor all = figures.sum(0);
    const auto sums = all.accessor<double, 1>();
    Metrics shares = {{"mean_token_accuracy", sums[1] / sums[0]}};
    if (sums[2] > 0) shares["exact_match"] = sums[3] / sums[2];
    return shares;
  }
};

}  // namespace

std::unique_ptr<Objective> make_cross_entropy(const v1::JobSpec& spec) {
  return std::make_unique<CrossEntropy>(spec.label_smoothing_factor());
}

std::unique_ptr<Objective> make_measured_cross_entropy(const v1::JobSpec& spec) {
  return std::make_unique<MeasuredCrossEntropy>(spec.label_smoothing_factor());
}

}  // namespace hone::train
