#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "hone/v1/job_spec.pb.h"

namespace hone::spec {

// Lowers the rate when evaluations stop improving, as torch's ReduceLROnPlateau does.
struct PlateauRule {
  struct State {
    double rate = 0;
    std::optional<double> best;
    std::int64_t bad_evaluations = 0;
    std::int64_t cooldown_left = 0;
  };

  bool maximise;
  bool relative;
  double factor;
  double threshold;
  double min_rate;
  double min_change;
  std::int64_t patience;
  std::int64_t cooldown;

  void observe(double metric, State& state) const;
};

// Trainer's learning-rate schedules. They live beside the spec so that a bad
// `lr_scheduler_kwargs` is refused when the job is submitted.
class Schedule {
 public:
  Schedule(const v1::JobSpec& spec, std::int64_t total_steps);

  // The rate of the update that follows `updates` others, before any PlateauRule.
  double rate(std::int64_t updates) const;
  bool warms_up() const { return warms_up_; }
  const std::optional<PlateauRule>& plateau() const { return plateau_; }

 private:
  double peak_;
  bool warms_up_ = true;
  std::function<double(double)> factor_;
  std::optional<PlateauRule> plateau_;
};

}  // namespace hone::spec
