// Adafactor as Trainer sets it up: the schedule's rate, no momentum, and no scaling by a weight's
// size. Of a matrix's squared gradients it keeps only the means of the rows and of the columns.
#include "worker/optim/rule.h"

namespace hone::optim {
namespace {

constexpr double kEpsilon = 1e-30;
constexpr double kDecayPower = -0.8;

class Adafactor final : public Rule {
 public:
  Adafactor(const Subject& subject, const Setup& setup)
      : sum_dtype_(ops::sum_dtype(setup.plan)),
        weight_decay_(subject.weight_decay),
        rows_(
            at::zeros_like(subject.weight.dim() > 1 ? subject.weight.select(-1, 0) : subject.weight,
                           {}, at::MemoryFormat::Contiguous)) {
    if (subject.weight.dim() > 1)
      columns_ = at::zeros_like(subject.weight.select(-2, 0), {}, at::MemoryFormat::Contiguous);
  }

  States state() const override {
    if (!columns_.defined()) return {{"exp_avg_sq", rows_}};
    return {{"exp_avg_sq_row", rows_}, {"exp_avg_sq_col", columns_}};
  }

 private:
  void move(const Tensor& weight, const Tensor& gradient, const Step& step) override {
    const double share = std::pow(step.number, kDecayPower);
    const Tensor squares = gradient.square();
    if (columns_.defined()) {
      rows_.lerp_(squares.mean(-1) + kEpsilon, share);
      columns_.lerp_(squares.mean(-2) + kEpsilon, share);
      gradient.mul_((rows_ / rows_.mean(-1, true)).rsqrt().unsqueeze(-1))
          .mul_(columns_.rsqrt().unsqueeze(-2));
    } else {
      gradient.mul_(rows_.lerp_(squares + kEpsilon, share).rsqrt());
    }
    // An update's root mean square is at most 1. Short fp32 norms are summed in fp64, if there is
    // any.
    const Tensor norm = at::linalg_vector_norm(gradient, 2, -1).to(sum_dtype_).norm();
    const Tensor excess = (norm / std::sqrt(gradient.numel())).clamp_min(1).to(at::kFloat);
    if (weight_decay_ > 0) weight.mul_(1 - step.rate * weight_decay_);
    weight.addcdiv_(gradient, excess, -step.rate);
  }

  at::ScalarType sum_dtype_;
  double weight_decay_;
  // For a vector, all of its values.
  Tensor rows_;
  Tensor columns_;
};

}  // namespace

std::unique_ptr<Rule> adafactor_rule(const Subject& subject, const Setup& setup) {
  return std::make_unique<Adafactor>(subject, setup);
}

std::unique_ptr<Optimizer> make_adafactor(const Setup& setup) {
  return by_tensor(setup, [&](const Subject& subject) { return adafactor_rule(subject, setup); });
}

}  // namespace hone::optim
