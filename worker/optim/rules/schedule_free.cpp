// Defazio's schedule-free AdamW and RAdam. z takes the steps, x is a weighted mean of its path, and
// gradients are taken at y, between the two.
//
// The weights are y only within a step. Between steps they are x, which is therefore what is
// evaluated and saved, and a resume has nothing to convert.
#include "worker/optim/rule.h"

namespace hone::optim {
namespace {

class ScheduleFree final : public Rule {
 public:
  ScheduleFree(const Subject& subject, const Setup& setup, bool rectifies)
      : settings_(setup.adam(subject.weight_decay)),
        rectifies_(rectifies),
        warmup_steps_(setup.spec.warmup_steps()),
        step_power_(setup.choice.get<double>("r")),
        rate_power_(setup.choice.get<double>("weight_lr_power")),
        z_(subject.weight.clone()),
        mean_square_(at::zeros_like(z_)),
        history_(at::zeros({2}, at::kDouble)) {}

  bool begin_step(const ops::Trained& tensor) override {
    tensor.working.copy_(tensor.master.lerp_(z_, 1 - settings_.beta1));
    return true;
  }

  void skip_step(const ops::Trained& tensor) override { tensor.working.copy_(to_x(tensor.master)); }

  States state() const override {
    return {{"z", z_},
            {"exp_avg_sq", mean_square_},
            {"lr_max_and_weight_sum", history_, State::Form::kWhole}};
  }

 private:
  const Tensor& to_x(const Tensor& y) const { return y.lerp_(z_, 1 - 1 / settings_.beta1); }

  // On top of the schedule's rate. RAdam stands still until the variance of its steps is finite.
  double rate_factor(double number) const {
    if (!rectifies_) return warmup_steps_ >= 1 ? std::min(number / warmup_steps_, 1.0) : 1;
    const double power = std::pow(settings_.beta2, number);
    const double limit = 2 / (1 - settings_.beta2) - 1;
    const double length = limit - 2 * number * power / (1 - power);
    if (length <= 4) return 0;
    return std::sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length));
  }

  void move(const Tensor& weight, const Tensor& gradient, const Step& step) override {
    const auto number = static_cast<double>(step.number);
    const double rate = step.rate * rate_factor(number);
    double& highest_rate = history_.data_ptr<double>()[0];
    double& total_weight = history_.data_ptr<double>()[1];
    highest_rate = std::max(highest_rate, rate);
    const double step_weight = std::pow(number, step_power_) * std::pow(highest_rate, rate_power_);
    total_weight += step_weight;

    mean_square_.mul_(settings_.beta2).addcmul_(gradient, gradient, 1 - settings_.beta2);
    gradient.div_(
        (mean_square_ / (1 - std::pow(settings_.beta2, number))).sqrt_().add_(settings_.epsilon));
    if (settings_.weight_decay > 0) gradient.add_(weight, settings_.weight_decay);
    const Tensor& x = to_x(weight);
    x.lerp_(z_.sub_(gradient, rate), total_weight > 0 ? step_weight / total_weight : 0);
  }

  ops::AdamWSettings settings_;
  bool rectifies_;
  double warmup_steps_;
  double step_power_;
  double rate_power_;
  Tensor z_;
  Tensor mean_square_;
  // On the host.
  Tensor history_;
};

std::unique_ptr<Optimizer> make(const Setup& setup, bool rectifies) {
  return by_tensor(setup, [&](const Subject& subject) {
    return std::make_unique<ScheduleFree>(subject, setup, rectifies);
  });
}

}  // namespace

std::unique_ptr<Optimizer> make_schedule_free_adamw(const Setup& setup) {
  return make(setup, false);
}
std::unique_ptr<Optimizer> make_schedule_free_radam(const Setup& setup) {
  return make(setup, true);
}

}  // namespace hone::optim
