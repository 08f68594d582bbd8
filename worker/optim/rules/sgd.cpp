// torch's SGD, whose weight decay is part of the gradient.
#include "worker/optim/rule.h"

namespace hone::optim {
namespace {

class Sgd final : public Rule {
 public:
  Sgd(const Subject& subject, const spec::OptimizerChoice& choice)
      : weight_decay_(subject.weight_decay),
        momentum_(choice.get<double>("momentum")),
        dampening_(choice.get<double>("dampening")),
        nesterov_(choice.get<bool>("nesterov")),
        velocity_(momentum_ > 0 ? at::zeros_like(subject.weight) : Tensor()) {}

  States state() const override {
    return velocity_.defined() ? States{{"momentum_buffer", velocity_}} : States();
  }

 private:
  void move(const Tensor& weight, const Tensor& gradient, const Step& step) override {
    if (weight_decay_ > 0) gradient.add_(weight, weight_decay_);
    Tensor direction = gradient;
    if (velocity_.defined()) {
      velocity_.mul_(momentum_).add_(gradient, step.number == 1 ? 1 : 1 - dampening_);
      direction = nesterov_ ? gradient.add_(velocity_, momentum_) : velocity_;
    }
    weight.add_(direction, -step.rate);
  }

  double weight_decay_;
  double momentum_;
  double dampening_;
  bool nesterov_;
  Tensor velocity_;
};

}  // namespace

std::unique_ptr<Optimizer> make_sgd(const Setup& setup) {
  return by_tensor(
      setup, [&](const Subject& subject) { return std::make_unique<Sgd>(subject, setup.choice); });
}

}  // namespace hone::optim
