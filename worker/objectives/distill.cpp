// Distillation: at each labelled token, the model's distribution is to become the teacher's.
#include "worker/objectives/answer_figures.h"

namespace hone::train {
namespace {

class Distill final : public Objective {
 public:
  Distill(const v1::JobSpec& spec, const Engine& teacher) : spec_(spec), teacher_(teacher) {}

  Tensor prepare(Examples step, const arch::Layout& /*layout*/) const override {
    return answer_lengths(step, teacher_.model.device());
  }

  double divisor(Examples step) const override { return count_labels(step); }

  Loss loss(Outputs& outputs, const Tensor& lengths) const override {
    const auto [sum, entropy] = outputs.divergence(teacher_, spec_.beta(), spec_.temperature());
    return {sum, at::cat({entropy.unsqueeze(1), lengths}, 1)};
  }

  std::int64_t figure_count() const override { return 2; }

  Metrics metrics(const Tensor& figures, bool /*is_evaluation*/) const override {
    const Tensor totals = figures.sum(0);
    return {{"entropy", (totals[0] / totals[1]).item<double>()}};
  }

 private:
  const v1::JobSpec& spec_;
  const Engine& teacher_;
};

}  // namespace

std::unique_ptr<Objective> make_distill(const v1::JobSpec& spec, const Engine& teacher) {
  return std::make_unique<Distill>(spec, teacher);
}

}  // namespace hone::train
