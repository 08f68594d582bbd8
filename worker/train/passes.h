// Splits a step's examples among the ranks, cuts this rank's share into passes, and runs those.
//
// Every rank is given all the examples, unpacked. How they are split changes only the rounding. A
// loss comes back as a scalar of ops::sum_dtype on the device, the same on all ranks, and is not
// waited for.
#pragma once

#include <set>

#include "worker/objectives/objective.h"

namespace hone::train {

struct StepLoss {
  Tensor total;
  // The loss that balances the experts, before its weight. Undefined if that is 0.
  Tensor balancing;
  // The objective's, of all examples. Undefined if it has none.
  Tensor figures;
};

// Also adds the gradient of `loss_scale` times the loss to the model's buffers. Dropout is a
// function of `step_key` and of each example's index, and without that key there is none.
StepLoss forward_backward(const Engine& engine, const Objective& objective, Examples examples,
                          const arch::Layout& layout, const Tensor& loss_scale,
                          std::optional<std::uint64_t> step_key, double balancing_weight = 0);

// Without dropout or gradients.
StepLoss evaluate_loss(const Engine& engine, const Objective& objective, Examples examples,
                       const arch::Layout& layout, double balancing_weight = 0);

// Starts to decode the images that this rank will need for a later step.
void prefetch(const Engine& engine, Examples examples, const arch::Layout& layout);

// The roles of the stacks that the examples go through.
std::set<arch::Role> roles_run_by(Examples examples);

}  // namespace hone::train
