#include "worker/train/strategies.h"

#include <cmath>

#include "common/spec/resolve.h"

namespace hone::train {

Due due_after(std::int64_t step, const v1::Job& job) {
  const v1::JobSpec& spec = job.spec();
  const v1::Summary& plan = job.summary();
  const bool last = step == plan.total_steps();
  const auto falls_due = [&](const std::string& strategy, double interval, bool also_last) {
    if (strategy == "epoch") return last || step % plan.steps_per_epoch() == 0;
    if (strategy != "steps") return false;
    return step % spec::steps_of(interval, plan.total_steps()) == 0 || (also_last && last);
  };
  const double steps_per_delay =
      spec.eval_strategy() == "epoch" ? static_cast<double>(plan.steps_per_epoch()) : 1;
  return {.log = falls_due(spec.logging_strategy(), spec.logging_steps(), false) ||
                 (step == 1 && spec.logging_first_step()),
          .evaluate = falls_due(spec.eval_strategy(), spec.eval_steps(), true) &&
                      static_cast<double>(step) >= spec.eval_delay() * steps_per_delay,
          .save = falls_due(spec.save_strategy(), spec.save_steps(), true)};
}

bool EarlyStopping::observe(double metric) {
  if (!spec::tracks_best(spec_)) return false;
  const double sign = spec_.greater_is_better() ? 1 : -1;
  double gain = state_.has_best() ? sign * (metric - state_.best().metric()) : INFINITY;
  if (!std::isfinite(metric)) gain = 0;

  const std::int64_t stale =
      gain > spec_.early_stopping_threshold() ? 0 : state_.evaluations_without_improvement() + 1;
  state_.set_evaluations_without_improvement(stale);
  if (spec_.has_early_stopping_patience() && stale >= spec_.early_stopping_patience())
    state_.set_stopped_early(true);
  if (gain <= 0) return false;
  state_.mutable_best()->set_step(state_.step());
  state_.mutable_best()->set_metric(metric);
  return true;
}

}  // namespace hone::train
