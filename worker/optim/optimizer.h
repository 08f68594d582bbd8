#pragma once

#include <map>
#include <memory>

#include "common/spec/optimizers.h"
#include "worker/model/weights/parameters.h"

namespace hone::optim {

// One update. Each role of a model has its own rate and count, and may sit a step out.
struct Step {
  // Where the masters lie.
  ops::UpdateScalars on_device;
  // The same on the host, only for an optimizer that `reads_step`.
  double rate = 0;
  std::int64_t number = 0;
  bool is_skipped = false;

  Step at(double relative_rate) const;
};

// What turns gradients into new weights. Clipping, loss scaling and the schedule are not its
// business: they reach it as scalars. It works on this rank's range of each unit.
class Optimizer {
 public:
  virtual ~Optimizer() = default;
  // Called once before each step's gradients are made. Until `update`, the weights may be others
  // than those that are evaluated and saved; it returns whether they are.
  virtual bool begin_step() { return false; }
  // Whether it needs a step's values on the host, which then waits for the device once a step.
  virtual bool reads_step() const { return false; }
  // Updates a unit's masters and working copies unless told to skip, and clears its gradients.
  virtual void update(std::size_t unit, const Step& step) = 0;
  // Views of all its state, by names that do not depend on the buffers' layout.
  virtual models::TensorShards state() const = 0;
};

// The parameters must outlive the optimizer.
struct Setup {
  const models::Parameters& parameters;
  const v1::JobSpec& spec;
  spec::OptimizerChoice choice{spec};
  // For where the masters lie.
  ops::KernelPlan plan = parameters.shard_config().offloads ? ops::KernelPlan() : parameters.plan();

  ops::AdamWSettings adam(double weight_decay) const {
    return {spec.adam_beta1(), spec.adam_beta2(), spec.adam_epsilon(), weight_decay};
  }
};

std::unique_ptr<Optimizer> make_optimizer(const Setup& setup);

#define OPTIMIZER(id, ...) std::unique_ptr<Optimizer> make_##id(const Setup& setup);
#include "common/spec/optimizer_list.inc"
#undef OPTIMIZER

}  // namespace hone::optim
