#pragma once

#include "worker/objectives/reference.h"

namespace hone::train {

using Metrics = std::map<std::string, double>;

// What a job minimises. The loss of a step is the sum of its passes' losses, over the step's
// divisor. So it does not depend on how the step is split among ranks and passes, which only the
// loop knows. All examples here are unpacked, and no function but `foresee` may wait for the
// device.
class Objective {
 public:
  struct Loss {
    // Over the examples of one pass, as a scalar on the device.
    Tensor sum;
    // [examples, figure_count()], for `metrics`.
    Tensor figures;
  };

  virtual ~Objective() = default;

  // Every rank is given the whole step for these three, and must find the same.

  // Called for every step before the model first changes, if the reference is kept.
  virtual void foresee(Examples /*step*/, const arch::Layout& /*layout*/) const {}
  // What the loss takes as given, such as targets or the reference's scores: a row for each
  // example, on the device. It may run the model without gradients.
  virtual Tensor prepare(Examples /*step*/, const arch::Layout& /*layout*/) const { return {}; }
  // Such as the number of labelled tokens.
  virtual double divisor(Examples step) const { return static_cast<double>(step.size()); }

  // `given` has the pass's rows of what `prepare` returned.
  virtual Loss loss(Outputs& outputs, const Tensor& given) const = 0;

  virtual std::int64_t figure_count() const { return 0; }
  // From the figures of a whole step or evaluation, in fp64 on the host.
  virtual Metrics metrics(const Tensor& /*figures*/, bool /*is_evaluation*/) const { return {}; }
};

double count_labels(Examples examples);

// The mean cross-entropy of a step's labelled tokens, as Trainer has it.
std::unique_ptr<Objective> make_cross_entropy(const v1::JobSpec& spec);
// The same for evaluations, with the accuracy of tokens and of whole answers.
std::unique_ptr<Objective> make_measured_cross_entropy(const v1::JobSpec& spec);
// The others keep their arguments, which must outlive them.
std::unique_ptr<Objective> make_dpo(const v1::JobSpec& spec, Reference& reference);
// No sequence that it makes is longer than `max_length`.
std::unique_ptr<Objective> make_kto(const v1::JobSpec& spec, Reference& reference,
                                    std::int64_t max_length);
std::unique_ptr<Objective> make_reward(const v1::JobSpec& spec, const Engine& engine);
std::unique_ptr<Objective> make_classify(const v1::JobSpec& spec, const Engine& engine);
// Its examples are answers, with the values of answer_values.h.
std::unique_ptr<Objective> make_grpo(const v1::JobSpec& spec, const Engine& engine);
std::unique_ptr<Objective> make_distill(const v1::JobSpec& spec, const Engine& teacher);

// The one that the job's keys ask for. The teacher is null unless it has one.
std::unique_ptr<Objective> make_objective(const v1::JobSpec& spec, Reference& reference,
                                          const Engine* teacher, std::int64_t max_length);

}  // namespace hone::train
