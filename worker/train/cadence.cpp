#include "worker/train/cadence.h"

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

}  // namespace hone::train
