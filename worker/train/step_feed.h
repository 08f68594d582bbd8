#pragma once

#include "data/examples/sampler.h"
#include "worker/train/rollouts/rollouts.h"

namespace hone::train {

// Gives each step its examples: the job's own, or answers that the model writes to them. Its
// arguments must outlive it.
class StepFeed {
 public:
  // Valid until the next one.
  struct Step {
    // They may be packed.
    Examples examples;
    // Null unless answers were written for it, and perhaps for the steps after it.
    const Written* written = nullptr;
  };

  // The rollouts are null for a job that samples no answers.
  StepFeed(const Task& task, Rollouts* rollouts);

  // Steps count from 1, and must come in order. As Rollouts::write.
  Step examples_of(std::int64_t step);
  // Empty if that is not known yet.
  Examples look_ahead(std::int64_t step);

 private:
  bool is_on_policy(std::int64_t step) const;

  const Task& task_;
  Rollouts* rollouts_;
  spec::Rounds rounds_;
  data::TokenFile tokens_;
  data::Sampler sampler_;
  data::Sampler look_ahead_;
  Written written_;
  // The answers of a round that has several steps.
  std::optional<data::TokenFile> kept_;
};

}  // namespace hone::train
