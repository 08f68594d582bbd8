#include "worker/optim/updater.h"

#include "arch/trained.h"
#include "common/base/progress.h"
#include "worker/ops/off_device.h"
#include "worker/ops/transfer.h"

namespace hone::optim {
namespace {

// The defaults of torch's GradScaler.
constexpr double kFirstLossScale = 65536;
constexpr std::int64_t kStepsBeforeDoubling = 2000;

}  // namespace

UpdateResult UpdateResult::from(const Tensor& values) {
  const Tensor wide = values.to(at::kDouble);
  const auto at = wide.accessor<double, 1>();
  return {at[0], at[1],      at[2],
          at[3], at[4] != 0, at.size(0) > 5 ? std::optional(at[5]) : std::nullopt};
}

Updater::Updater(const models::Parameters& parameters, const v1::JobSpec& spec,
                 std::int64_t total_steps)
    : parameters_(parameters),
      max_norm_(spec.max_grad_norm()),
      dynamic_scale_(parameters.units().front().working.whole.scalar_type() == at::kHalf),
      schedule_(spec, total_steps),
      plateau_{.rate = spec.learning_rate()} {
  for (const models::Unit& unit : parameters.units()) {
    if (unit.working.whole.numel() > 0) groups_[unit.role] = {arch::relative_rate(spec, unit.role)};
  }
  std::vector<double> rates(total_steps);
  for (std::int64_t i = 0; i < total_steps; ++i) rates[i] = schedule_.rate(i);

  const at::TensorOptions device(parameters.units().front().working.whole.device());
  const at::ScalarType wide = ops::sum_dtype(parameters.plan());
  rates_ = at::tensor(rates, at::kDouble).to(wide).to(device.device());
  updates_ = at::zeros({}, device.dtype(at::kLong));
  loss_scale_ = at::full({}, dynamic_scale_ ? kFirstLossScale : 1, device.dtype(wide));
  steps_at_scale_ = at::zeros_like(updates_);

  std::optional<ops::OffDevice> on_the_host;
  if (parameters.shard_config().offloads) on_the_host.emplace();
  optimizer_ = make_optimizer({parameters, spec});
}

bool Updater::begin_step() {
  const bool has_moved = optimizer_->begin_step();
  if (has_moved && parameters_.shard_config().offloads) parameters_.refresh_working_copies();
  return has_moved;
}

void Updater::read_on_host(Steps& steps) const {
  ops::Tensors scalars;
  for (const auto& [role, step] : steps) {
    const ops::UpdateScalars& own = step.on_device;
    scalars.insert(scalars.end(), {own.rate, own.divisor, own.number, own.skip});
  }
  const Tensor rows = at::stack(scalars).cpu().view({std::ssize(steps), -1});
  for (std::int64_t row = 0; auto& [role, step] : steps) {
    const ops::Tensors values = rows[row++].unbind();
    const ops::UpdateScalars own{values[0], values[1], values[2], values[3]};
    step = {parameters_.shard_config().offloads ? own : step.on_device, own.rate.item<double>(),
            own.number.item<std::int64_t>(), own.skip.item<float>() != 0};
  }
}

// With the optimizer on the host, all the gradients set out at once. The host updates each unit as
// its own arrives, and sends its weights back while it works on the next.
void Updater::update(Steps steps) {
  const bool offloads = parameters_.shard_config().offloads;
  std::optional<ops::OffDevice> on_the_host;
  if (offloads) on_the_host.emplace();
  if (offloads || optimizer_->reads_step()) read_on_host(steps);

  const std::vector<models::Unit>& units = parameters_.units();
  std::vector<ops::HostCopy> gradients;
  for (std::size_t index = 0; offloads && index < units.size(); ++index) {
    gradients.emplace_back(units[index].gradient.share, units[index].own.gradient);
    units[index].gradient.share.zero_();
  }
  for (std::size_t index = 0; index < units.size(); ++index) {
    const models::Unit& unit = units[index];
    if (unit.own.master.numel() == 0) continue;
    if (offloads) gradients[index].wait();
    optimizer_->update(index, steps.at(unit.role));
    note_progress();
    if (!offloads) continue;
    // The gradient's pinned room is free until the next step's copy, which is queued after this.
    const Tensor& weights = unit.working.share;
    const Tensor rounded =
        unit.own.gradient.view(weights.scalar_type()).narrow(0, 0, weights.numel());
    weights.copy_(rounded.copy_(unit.own.master), /*non_blocking=*/true);
  }
}

Tensor Updater::step(const Tensor& loss, const Tensor& squares, const std::set<arch::Role>& ran) {
  const Tensor norm = squares.sqrt() / loss_scale_;
  const Tensor skipped = (norm + loss).isfinite().logical_not();
  const Tensor rate = rates_.index_select(0, updates_.view(1)).squeeze(0);
  const Tensor divisor =
      max_norm_ > 0 ? loss_scale_ * ((norm + 1e-6) / max_norm_).clamp_min(1) : loss_scale_;
  Steps steps;
  for (auto& [role, group] : groups_) {
    Tensor& missed = group.missed_updates;
    steps[role].on_device = {
        .rate = (rate * group.relative_rate).to(at::kFloat),
        .divisor = divisor.to(at::kFloat),
        .number = ((missed.defined() ? updates_ - missed : updates_) + 1).to(at::kFloat),
        .skip = (ran.contains(role) ? skipped : at::ones_like(skipped)).to(at::kFloat)};
    if (!ran.contains(role))
      missed = (missed.defined() ? missed : at::zeros_like(updates_)) + skipped.logical_not();
  }
  update(std::move(steps));

  Tensor result = at::stack({loss, norm, rate, loss_scale_, skipped.to(loss_scale_.scalar_type())});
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
  for (const auto& [role, group] : groups_) {
    if (group.missed_updates.defined())
      (*state.mutable_missed_updates())[arch::name_of(role)] =
          group.missed_updates.item<std::int64_t>();
  }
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
  for (auto& [role, group] : groups_) {
    if (const auto saved = state.missed_updates().find(arch::name_of(role));
        saved != state.missed_updates().end())
      group.missed_updates = at::full_like(updates_, saved->second);
  }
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
