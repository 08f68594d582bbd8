// GaLore: another rule runs on a gradient's part along its largest singular vectors, and so keeps
// state only of that size. The vectors are found anew at intervals.
#include <set>

#include "worker/optim/rule.h"

namespace hone::optim {
namespace {

// The AdamW of the galore_torch package. It adds epsilon before the bias correction, and decays
// last.
class OlderAdamW final : public AdamWRule {
 public:
  OlderAdamW(const Subject& subject, const Setup& setup)
      : AdamWRule(setup.plan, subject.weight, setup.adam(0)),
        weight_decay_(subject.weight_decay),
        epsilon_(setup.spec.has_adam_epsilon() ? setup.spec.adam_epsilon() : 1e-6) {}

  bool reads_step() const override { return true; }
  void update(const ops::Trained& tensor, const Step& step) override {
    settings_.epsilon = epsilon_ / std::sqrt(1 - std::pow(settings_.beta2, step.number));
    AdamWRule::update(tensor, step);
    if (weight_decay_ > 0) tensor.working.copy_(tensor.master.mul_(1 - step.rate * weight_decay_));
  }

 private:
  double weight_decay_;
  double epsilon_;
};

class Projected final : public Rule {
 public:
  Projected(const Subject& subject, const spec::OptimizerChoice& choice,
            const RuleMaker& make_inner)
      : weight_decay_(subject.weight_decay),
        decays_first_(choice.kind().state == spec::OptimizerKind::State::kFactors),
        scale_(choice.get<double>("scale")),
        interval_(choice.get<int>("update_proj_gap")) {
    const std::int64_t rows = subject.weight.size(0);
    const std::int64_t columns = subject.weight.size(1);
    const auto rank = std::min<std::int64_t>({choice.get<int>("rank"), rows, columns});
    const auto sides = choice.projected_sides(rows, columns);
    if (sides.rows) left_ = subject.weight.new_zeros({rows, rank});
    if (sides.columns) right_ = subject.weight.new_zeros({rank, columns});
    inner_ = make_inner({.weight = subject.weight.new_zeros(
                             {sides.rows ? rank : rows, sides.columns ? rank : columns})});
  }

  States state() const override {
    States tensors = inner_->state();
    if (left_.defined()) tensors.push_back({"projector.left", left_});
    if (right_.defined()) tensors.push_back({"projector.right", right_});
    return tensors;
  }

 private:
  void find_directions(const Tensor& gradient) const {
    const auto [left, sizes, right] = at::linalg_svd(gradient, /*full_matrices=*/false);
    if (left_.defined()) left_.copy_(left.slice(1, 0, left_.size(1)));
    if (right_.defined()) right_.copy_(right.slice(0, 0, right_.size(0)));
  }

  void move(const Tensor& weight, const Tensor& gradient, const Step& step) override {
    if ((step.number - 1) % interval_ == 0) find_directions(gradient);
    Tensor small = left_.defined() ? left_.t().mm(gradient) : gradient;
    if (right_.defined()) small = small.mm(right_.t());

    // The inner rule moves a weight of zero, which leaves its change.
    Tensor change = at::zeros_like(small);
    Step undivided = step;
    undivided.on_device.divisor = at::ones_like(step.on_device.divisor);
    inner_->update({change, change, small}, undivided);
    if (left_.defined()) change = left_.mm(change);
    if (right_.defined()) change = change.mm(right_);

    const double kept = 1 - step.rate * weight_decay_;
    if (kept != 1) weight.mul_(kept);
    weight.add_(change, decays_first_ ? scale_ : scale_ * kept);
  }

  double weight_decay_;
  bool decays_first_;
  double scale_;
  std::int64_t interval_;
  Tensor left_;
  Tensor right_;
  std::unique_ptr<Rule> inner_;
};

std::unique_ptr<Optimizer> around(const Setup& setup, const RuleMaker& make_inner) {
  bool projects_any = false;
  std::set<std::string> linear_layers;
  auto optimizer = by_tensor(setup, [&](Subject subject) -> std::unique_ptr<Rule> {
    // Under GaLore, Trainer makes no exception of embeddings' state.
    const bool is_linear = subject.weight.dim() == 2 && !std::exchange(subject.is_embedding, false);
    if (is_linear) linear_layers.insert(subject.module.substr(subject.module.rfind('.') + 1));
    if (!is_linear || !setup.choice.projects(subject.module)) return make_inner(subject);
    projects_any = true;
    return std::make_unique<Projected>(subject, setup.choice, make_inner);
  });
  if (!projects_any) {
    refuse("optim_target_modules: {} matches none of the linear layers that are trained: {}",
           fmt::join(setup.spec.optim_target_modules(), ", "), fmt::join(linear_layers, ", "));
  }
  return optimizer;
}

}  // namespace

std::unique_ptr<Optimizer> make_galore_adamw(const Setup& setup) {
  return around(
      setup, [&](const Subject& subject) { return std::make_unique<OlderAdamW>(subject, setup); });
}

std::unique_ptr<Optimizer> make_galore_adamw_8bit(const Setup& setup) {
  return around(setup, [&](const Subject& subject) { return adamw_8bit_rule(subject, setup); });
}

std::unique_ptr<Optimizer> make_galore_adafactor(const Setup& setup) {
  return around(setup, [&](const Subject& subject) { return adafactor_rule(subject, setup); });
}

}  // namespace hone::optim
