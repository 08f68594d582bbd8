#pragma once

#include "worker/engine/batch_builder.h"

namespace hone::train {

// One forward pass of the model, and what a loss can ask of it. The logits of all labelled tokens
// would be the largest tensor of a step, so each call takes the head in chunks, and none keeps
// them.
//
// A labelled token is one whose label is learnt. They are in the order of the examples.
class Outputs {
 public:
  // What turns a pass into a training pass.
  struct Training {
    // Dropout is a function of it, of each example's index and of the position.
    std::uint64_t step_key;
    // What the pass's loss is multiplied by before its backward pass: an fp32 scalar on the device.
    Tensor scale;
  };

  // Runs the examples up to the head. The engine must outlive it.
  Outputs(const Engine& engine, Examples examples, const arch::Layout& layout,
          std::optional<Training> training, bool sums_router_load = false);

  // As models::Slot::Kind::kRouterLoad, if it was asked for.
  const Tensor& router_load() const { return router_load_; }

  // The sum of the labelled tokens' cross-entropies, as a scalar of ops::sum_dtype. This is the
  // fast path: each chunk of logits becomes its own gradient in place. So the result must be a term
  // of the loss as it is, and cannot be weighted.
  Tensor cross_entropy(double label_smoothing);

  // Each labelled token's log probability, in fp32, for any other loss to be made from. The
  // backward pass makes the logits again.
  Tensor log_probs() const;

  // Adds the gradient of `scale` times the loss to the model's buffers. Call it once, and only for
  // a training pass.
  void backward(const Tensor& loss);

 private:
  // Calls `body` with each chunk's states, labels and dropout keys.
  template <class Body>
  void for_each_chunk(const Tensor& states, const Body& body) const;

  const models::Model& model_;
  std::int64_t rows_per_chunk_;
  // Undefined outside training, as the keys are.
  Tensor scale_;
  Tensor router_load_;
  // These have a row for each labelled token.
  Tensor hidden_;
  Tensor labels_;
  Tensor keys_;
  // What `cross_entropy` has already sent back through the head, chunk by chunk.
  ops::Tensors d_hidden_;
};

}  // namespace hone::train
