#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "data/prepare/report.h"
#include "worker/engine/device_memory.h"
#include "worker/optim/updater.h"
#include "worker/train/report/history.h"
#include "worker/train/report/work_meter.h"
#include "worker/train/rollouts/rollouts.h"

namespace hone::train {

// Follows the results of the steps: sums them, logs them, and fails a job whose loss stays
// non-finite. It reads a step's result only once the next step has been queued, so the device
// always has work. Its arguments must outlive it.
class StepMonitor {
 public:
  // On the device.
  struct Result {
    // What Updater::step returned, and then any loss that balances the experts.
    Tensor update;
    // As in StepLoss.
    Tensor figures;
  };

  // `rows` tells the examples' places.
  StepMonitor(internal::ResumeState& state, History& history, Reporter& reporter,
              const models::Model& model, const Objective& objective,
              const data::DataReport::Part& rows)
      : state_(state),
        history_(history),
        reporter_(reporter),
        model_(model),
        objective_(objective),
        rows_(rows) {}

  // Before the step that first learns from them.
  void add_answers(std::int64_t step, const Written& written);
  void add(std::int64_t step, Examples examples, const Work& work, const Result& result, bool log);
  // Waits for the step in flight, after which the state is up to date.
  void catch_up();
  // Leaves the time since the last step out of the speed, as after an evaluation.
  void restart_clock() { last_finish_ = Clock::now(); }

  // Whether the last step that was read had a non-finite loss or gradient.
  bool is_failing() const { return failures_in_a_row_ > 0; }
  // Refuses to end a job that has learnt nothing, or that was diverging as it ended.
  void check_ending(std::int64_t updates) const;

 private:
  using Clock = std::chrono::steady_clock;
  struct Pending {
    std::int64_t step;
    std::vector<std::int64_t> places;
    std::int64_t tokens;
    Work work;
    bool log;
    // The update and then the figures come in one copy, so that the host waits once.
    std::int64_t update_size;
    HostCopy result;
  };

  void add_metrics(const Metrics& metrics);
  void note_skip(const Pending& pending, const optim::UpdateResult& result);
  void log(const optim::UpdateResult& result);
  [[noreturn]] void fail_diverged() const;

  internal::ResumeState& state_;
  History& history_;
  Reporter& reporter_;
  const models::Model& model_;
  const Objective& objective_;
  const data::DataReport::Part& rows_;
  std::optional<Pending> pending_;
  Clock::time_point last_finish_ = Clock::now();
  int failures_in_a_row_ = 0;
};

}  // namespace hone::train
