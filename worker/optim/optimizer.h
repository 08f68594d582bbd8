#pragma once

#include <map>
#include <memory>

#include "common/spec/optimizers.h"
#include "worker/models/parameters.h"

namespace hone::optim {

// Each component has its own rate and count of updates, and may sit a step out.
using Scalars = std::map<shapes::Component, ops::UpdateScalars>;

// What turns gradients into new weights. Clipping, loss scaling and the schedule are not its
// business: they reach it as scalars. It works on this rank's range of each unit.
class Optimizer {
 public:
  virtual ~Optimizer() = default;
  // Called once before each step's gradients are made. Until `update`, the weights may be others
  // than those that are evaluated and saved; it returns whether they are.
  virtual bool begin_step() { return false; }
  // Updates masters and working copies unless told to skip, and clears the gradients.
  virtual void update(const Scalars& scalars) = 0;
  // Views of all its state, by names that do not depend on the buffers' layout.
  virtual models::Pieces state() const = 0;
};

// The parameters must outlive the optimizer.
struct Setup {
  const models::Parameters& parameters;
  const v1::JobSpec& spec;
  spec::OptimizerChoice choice{spec};

  ops::AdamWSettings adam(double weight_decay) const {
    return {spec.adam_beta1(), spec.adam_beta2(), spec.adam_epsilon(), weight_decay};
  }
};

std::unique_ptr<Optimizer> make_optimizer(const Setup& setup);

#define OPTIMIZER(id, ...) std::unique_ptr<Optimizer> make_##id(const Setup& setup);
#include "common/spec/optimizer_list.inc"
#undef OPTIMIZER

}  // namespace hone::optim
