#pragma once

#include <memory>
#include <set>

#include "common/spec/schedule.h"
#include "hone/internal/checkpoint.pb.h"
#include "worker/optim/optimizer.h"

namespace hone::optim {

using at::Tensor;

struct UpdateResult {
  double loss;
  // Before clipping, and without the loss scale.
  double grad_norm;
  double rate;
  // The one that this step's gradients carried.
  double loss_scale;
  bool skipped;
  // The loss that balances the experts, if the step has one.
  std::optional<double> aux_loss;

  // From the host's copy of what Updater::step returned, with that loss after it.
  static UpdateResult from(const Tensor& values);
};

// Everything between a step's gradients and its new weights: the norm, clipping, fp16's dynamic
// loss scale, the schedule and the optimizer. Whether an update is skipped is decided on the
// device, and all that depends on it lives there, so `step` never waits, unless the optimizer is on
// the host or reads the step there.
class Updater {
 public:
  Updater(const models::Parameters& parameters, const v1::JobSpec& spec, std::int64_t total_steps);

  // What the loss is to be multiplied by before the backward pass: a scalar on the device, of
  // ops::sum_dtype.
  const Tensor& loss_scale() const { return loss_scale_; }

  // To be called once before each step's gradients are made. Returns whether the weights have
  // moved.
  bool begin_step();
  // Applies the gradients and clears them. If they or `loss` are not finite, the weights stay, the
  // schedule waits and a dynamic scale halves. Returns an UpdateResult's values, on the device.
  // `squares` is the sum of all ranks' squared gradients. `ran` has the roles whose stacks ran on
  // any rank. The others have no gradient, and sit the step out.
  Tensor step(const Tensor& loss, const Tensor& squares, const std::set<arch::Role>& ran);

  // For schedules that follow the evaluations.
  void observe_evaluation(double metric);

  // These wait for the device.
  internal::UpdaterState state() const;
  void restore(const internal::UpdaterState& state);
  models::TensorShards optimizer_state() const { return optimizer_->state(); }

 private:
  void adjust_loss_scale(const Tensor& skipped);

  // The trained weights of one role.
  struct Group {
    double relative_rate;
    // The updates that it has sat out; undefined until there is one.
    Tensor missed_updates;
  };
  using Steps = std::map<arch::Role, Step>;
  void read_on_host(Steps& steps) const;
  void update(Steps steps);

  const models::Parameters& parameters_;
  std::unique_ptr<Optimizer> optimizer_;
  std::map<arch::Role, Group> groups_;
  double max_norm_;
  bool dynamic_scale_;
  spec::Schedule schedule_;
  spec::PlateauRule::State plateau_;
  // By the count of updates applied before.
  Tensor rates_;
  Tensor updates_;

  Tensor loss_scale_;
  Tensor steps_at_scale_;
};

}  // namespace hone::optim
