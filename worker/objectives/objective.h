#pragma once

#include "worker/engine/outputs.h"

namespace hone::train {

// What a job minimises. The loss of a step is the sum of its passes' losses, over the step's
// divisor. So it does not depend on how the step is split among ranks and passes, which only the
// loop knows. All examples here are unpacked.
class Objective {
 public:
  virtual ~Objective() = default;

  // Such as the number of labelled tokens. Every rank is given the whole step, and must find the
  // same.
  virtual double divisor(Examples step) const = 0;

  // The sum over the examples of one pass, as a scalar on the device. It must not wait for the
  // device.
  virtual Tensor loss(Examples pass, Outputs& outputs) const = 0;
};

// The mean cross-entropy of a step's labelled tokens, as Trainer has it.
std::unique_ptr<Objective> make_cross_entropy(const v1::JobSpec& spec);

// The one that the job's keys ask for.
inline std::unique_ptr<Objective> make_objective(const v1::JobSpec& spec) {
  return make_cross_entropy(spec);
}

}  // namespace hone::train
