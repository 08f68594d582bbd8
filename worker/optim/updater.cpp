#include "worker/optim/updater.h"

#include "common/progress.h"
#include "worker/ops/off_device.h"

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
    : parameters_(parameters),
      max_norm_(spec.max_grad_norm()),
      dynamic_scale_(parameters.units().front().working.whole.scalar_type() == at::kHalf),
      schedule_(spec, total_steps),
      plateau_{.rate = spec.learning_rate()} {
  using enum shapes::Component;
  const auto share_of = [&](bool is_set, double rate) {
    return is_set ? rate / spec.learning_rate() : 1;
  };
  rate_shares_ = {{kLanguage, 1},
                  {kTower, share_of(spec.has_vision_tower_lr(), spec.vision_tower_lr())},
                  {kProjector, share_of(spec.has_mm_projector_lr(), spec.mm_projector_lr())}};
  std::erase_if(rate_shares_, [&](const auto& entry) { return !parameters.trains(entry.first); });
  std::vector<double> rates(total_steps);
  for (std::int64_t i = 0; i < total_steps; ++i) rates[i] = schedule_.rate(i);

  const at::TensorOptions device(parameters.units().front().working.whole.device());
  rates_ = at::tensor(rates, device.dtype(at::kDouble));
  updates_ = at::zeros({}, device.dtype(at::kLong));
  loss_scale_ = at::full({}, dynamic_scale_ ? kFirstLossScale : 1, device.dtype(at::kDouble));
  steps_at_scale_ = at::zeros_like(updates_);
  image_updates_ = at::zeros_like(updates_);
  std::optional<ops::OffDevice> on_the_host;
  if (parameters.division().offloads) on_the_host.emplace();
  optimizer_ = make_optimizer({parameters, spec});
}

bool Updater::begin_step() {
  const bool has_moved = optimizer_->begin_step();
  if (has_moved && parameters_.division().offloads) parameters_.refresh_working_copies();
  return has_moved;
}

void Updater::update(const Scalars& scalars) {
  if (!parameters_.division().offloads) return optimizer_->update(scalars);
  const ops::OffDevice on_the_host;
  for (const models::Unit& unit : parameters_.units()) {
    unit.own.gradient.copy_(unit.gradient.share);
    unit.gradient.share.zero_();
    note_progress();
  }
  Scalars copies;
  for (const auto& [component, own] : scalars)
    copies[component] = {own.rate.cpu(), own.divisor.cpu(), own.number.cpu(), own.skip.cpu()};
  optimizer_->update(copies);
  parameters_.refresh_working_copies();
}

Tensor Updater::step(const Tensor& loss, const Tensor& squares, bool has_images) {
  const Tensor norm = squares.sqrt() / loss_scale_;
  const Tensor skipped = (norm + loss).isfinite().logical_not();
  const Tensor rate = rates_.index_select(0, updates_.view(1)).squeeze(0);
  const Tensor divisor =
      max_norm_ > 0 ? loss_scale_ * ((norm + 1e-6) / max_norm_).clamp_min(1) : loss_scale_;
  Scalars scalars;
  for (const auto& [component, share] : rate_shares_) {
    const bool sees_text = component == shapes::Component::kLanguage;
    scalars[component] = {
        .rate = (rate * share).to(at::kFloat),
        .divisor = divisor.to(at::kFloat),
        .number = ((sees_text ? updates_ : image_updates_) + 1).to(at::kFloat),
        .skip = (sees_text || has_images ? skipped : at::ones_like(skipped)).to(at::kFloat)};
  }
  update(scalars);

  Tensor result = at::stack({loss, norm, rate, loss_scale_, skipped.to(at::kDouble)});
  updates_ += skipped.logical_not();
  if (has_images) image_updates_ += skipped.logical_not();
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
  state.set_image_updates(image_updates_.item<std::int64_t>());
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
  image_updates_.fill_(state.image_updates());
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
