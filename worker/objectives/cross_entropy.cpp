#include "worker/objectives/objective.h"

namespace hone::train {
namespace {

class CrossEntropy final : public Objective {
 public:
  explicit CrossEntropy(double label_smoothing) : label_smoothing_(label_smoothing) {}

  double divisor(Examples step) const override { return count_labels(step); }

  Loss loss(Outputs& outputs, const Tensor& /*given*/) const override {
    return {outputs.cross_entropy(label_smoothing_)};
  }

 private:
  double label_smoothing_;
};

}  // namespace

std::unique_ptr<Objective> make_cross_entropy(const v1::JobSpec& spec) {
  return std::make_unique<CrossEntropy>(spec.label_smoothing_factor());
}

}  // namespace hone::train
