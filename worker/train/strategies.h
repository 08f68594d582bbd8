// Trainer's rules for when to log, evaluate, save and stop.
#pragma once

#include "common/formats/checkpoint_folder.h"

namespace hone::train {

// What `logging_strategy`, `eval_strategy` and `save_strategy` ask for after a step.
struct Due {
  bool log;
  bool evaluate;
  bool save;
};

Due due_after(std::int64_t step, const v1::Job& job);

// Follows the best metric, and counts the evaluations since it last improved. All that it knows is
// in the state, and so in each checkpoint. Its arguments must outlive it.
class EarlyStopping {
 public:
  EarlyStopping(const v1::JobSpec& spec, ResumeState& state) : spec_(spec), state_(state) {}

  // Takes the metric of the state's step, and returns whether it is the best so far. Sets
  // `stopped_early` once the patience has run out.
  bool observe(double metric);

 private:
  const v1::JobSpec& spec_;
  ResumeState& state_;
};

}  // namespace hone::train
