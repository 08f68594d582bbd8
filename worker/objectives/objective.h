#pragma once

#include "arch/plan/memory.h"
#include "data/examples/token_file.h"
#include "worker/engine/batch_builder.h"

namespace hone::train {

using at::Tensor;
using data::Examples;

// The loss of a set of examples: the sum over their labelled tokens, divided by the count of those.
// How the set is dealt to the ranks and cut into passes, and the head into chunks, changes only the
// rounding. Every rank is given the whole set.
//
// Both calls return it as a scalar of ops::sum_dtype on the device, and do not wait for it.
class Objective {
 public:
  Objective(const Engine& engine, const arch::Layout& layout, double label_smoothing);

  // Also adds the gradient of `loss_scale` times the loss to the model's buffers. Dropout is a
  // function of `step_key` and of each sequence's place in the set.
  Tensor forward_backward(Examples examples, const Tensor& loss_scale,
                          std::uint64_t step_key) const;
  Tensor evaluate(Examples examples) const;
  // Has this rank's images of a later step decoded meanwhile.
  void expect(Examples examples) const;

 private:
  // Returns the sum of the tokens' losses. A defined `scale` asks for the backward pass of that
  // sum.
  Tensor run_pass(const BatchBuilder& builder, const Tensor& scale) const;

  Engine engine_;
  arch::Layout layout_;
  double label_smoothing_;
};

}  // namespace hone::train
