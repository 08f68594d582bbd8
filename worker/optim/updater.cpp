#include "worker/optim/updater.h"

namespace hone::optim {
namespace {

// The defaults of torch's GradScaler.
constexpr double kFirstLossScale = 65536;
constexpr std::int64_t kStepsBeforeDoubling = 2000;

}  // namespace

UpdateResult UpdateResult::from(const Tensor& values) {
  const auto at = values.accessor<double, 1>();
  return {at[0], at[1], at[2], at[3], at[4] != 0};
}

Updater::Updater(const models::Parameters& parameters, const v1::JobSpec& spec,
                 std::int64_t total_steps)
    : optimizer_(make_optimizer({parameters, spec})),
      max_norm_(spec.max_grad_norm()),
      dynamic_scale_(parameters.units().front().working.scalar_type() == at::kHalf),
      schedule_(spec, total_steps),
      plateau_{.rate = spec.learning_rate()} {
  for (const models::Unit& unit : parameters.units()) {
    if (unit.gradient.numel() > 0) gradients_.push_back(unit.gradient);
  }
  std::vector<double> rates(total_steps);
  for (std::int64_t i = 0; i < total_steps; ++i) rates[i] = schedule_.rate(i);

  const at::TensorOptions device(gradients_.front().device());
  rates_ = at::tensor(rates, device.dtype(at::kDouble));
  updates_ = at::zeros({}, device.dtype(at::kLong));
  loss_scale_ = at::full({}, dynamic_scale_ ? kFirstLossScale : 1, device.dtype(at::kDouble));
  steps_at_scale_ = at::zeros_like(updates_);
}

Tensor Updater::step(const Tensor& loss) {
  const Tensor norm = ops::sum_of_squares(gradients_).sqrt() / loss_scale_;
  const Tensor skipped = (norm + loss).isfinite().logical_not();
  const Tensor rate = rates_.index_select(0, updates_.view(1)).squeeze(0);
  const Tensor divisor =
      max_norm_ > 0 ? loss_scale_ * ((norm + 1e-6) / max_norm_).clamp_min(1) : loss_scale_;
  optimizer_->update({.rate = rate.to(at::kFloat),
                      .divisor = divisor.to(at::kFloat),
                      .number = (updates_ + 1).to(at::kFloat),
                      .skip = skipped.to(at::kFloat)});

  Tensor result = at::stack({loss, norm, rate, loss_scale_, skipped.to(at::kDouble)});
  updates_ += skipped.logical_not();
  if (dynamic_scale_) adjust_loss_scale(skipped);
  return result;
}

void Updater::adjust_loss_scale(const Tensor& skipped) {
  steps_at_scale_ += 1;
  const Tensor grows = steps_at_scale_.ge(kStepsBeforeDoubling);
  loss_scale_ = at::where(skipped, loss_scale_ / 2, at::where(grows, loss_scale_ * 2, loss_scale_));
  steps_at_scale_.masked_fill_(skipped.logical_or(grows), 0);
}

void Updater::observe_evaluation(double metric) {
  if (const auto& rule = schedule_.plateau()) {
    rule->observe(metric, plateau_);
    rates_.fill_(plateau_.rate);
  }
}

internal::UpdaterState Updater::state() const {
  internal::UpdaterState state;
  state.set_updates(updates_.item<std::int64_t>());
  if (dynamic_scale_) state.set_loss_scale(loss_scale_.item<double>());
  state.set_steps_at_scale(steps_at_scale_.item<std::int64_t>());
  if (plateau_.best) {
    auto& plateau = *state.mutable_plateau();
    plateau.set_rate(plateau_.rate);
    plateau.set_best(*plateau_.best);
    plateau.set_bad_evaluations(plateau_.bad_evaluations);
    plateau.set_cooldown_left(plateau_.cooldown_left);
  }
  return state;
}

void Updater::restore(const internal::UpdaterState& state) {
  updates_.fill_(state.updates());
  if (dynamic_scale_ && state.has_loss_scale()) {
    loss_scale_.fill_(state.loss_scale());
    steps_at_scale_.fill_(state.steps_at_scale());
  }
  if (schedule_.plateau() && state.has_plateau()) {
    const auto& plateau = state.plateau();
    plateau_ = {plateau.rate(), plateau.best(), plateau.bad_evaluations(), plateau.cooldown_left()};
    rates_.fill_(plateau_.rate);
  }
}

}  // namespace hone::optim
