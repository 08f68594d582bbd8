#pragma once

#include "worker/engine/batch_builder.h"
#include "worker/ops/cross_entropy.h"
#include "worker/ops/divergence.h"

namespace hone::train {

// One forward pass of the model, and what a loss can ask of it. The logits of all labelled tokens
// would be the largest tensor of a step, so each call takes the head in chunks, and none keeps
// them.
//
// A labelled token is one whose label is learnt. Results for sequences are in the order of
// `data::sequences_of` the examples, whatever they share.
class Outputs {
 public:
  struct Options {
    // What turns a pass into a training pass: the factor of its loss in the backward pass, as an
    // fp32 scalar on the device.
    Tensor scale;
    // Dropout is a function of it, of each example's index and of the position.
    std::optional<std::uint64_t> step_key;
    bool sums_router_load = false;
    bool without_adapter = false;
    // For several passes that no step has announced: each one's images are decoded during the last.
    bool decodes_ahead = false;
  };

  // Sums over each sequence's labelled tokens.
  struct LogProbs {
    // [sequences], fp32 and differentiable.
    Tensor sums;
    // [sequences] each: of the entropy, of the mean logit, and of 1 where the label is likeliest.
    Tensor entropy;
    Tensor mean_logit;
    Tensor correct;
  };

  // [sequences, width] each, in fp32: a column for each of a sequence's labelled tokens, and then
  // zeros.
  struct TokenLogProbs {
    // Differentiable.
    Tensor values;
    Tensor entropy;
  };

  // A label is hit if no token is likelier, and a turn if all of its labels are.
  struct Measures {
    // As the result of `cross_entropy`.
    Tensor loss;
    // [sequences] each.
    Tensor labels;
    Tensor labels_hit;
    Tensor turns;
    Tensor turns_hit;
  };
  struct Divergence {
    // Of all labelled tokens, and as the result of `cross_entropy`.
    Tensor sum;
    // [sequences]: the sum of the entropy of its labelled tokens.
    Tensor entropy;
  };

  // Runs the examples up to the head. They and the engine must outlive it.
  Outputs(const Engine& engine, Examples examples, const arch::Layout& layout, Options options);

  // As models::Slot::Kind::kRouterLoad, if it was asked for.
  const Tensor& router_load() const { return router_load_; }

  // The sum of the labelled tokens' cross-entropies, as a scalar of ops::sum_dtype. This is the
  // fast path: each chunk of logits becomes its own gradient in place. So the result must be a term
  // of the loss as it is, and cannot be weighted.
  Tensor cross_entropy(double label_smoothing);

  // For a pass without gradients.
  Measures measure(double label_smoothing) const;
  // From a teacher with the same vocabulary, by the same fast path. The caps are the models' own.
  Divergence divergence(const Engine& teacher, double beta, double temperature);

  // For any other loss to be made from. They must not outlive this. The temperature divides the
  // logits.
  LogProbs log_probs() const;
  TokenLogProbs token_log_probs(std::int64_t width, double temperature) const;

  // [sequences, labels], fp32 and differentiable, of a model that gives scores.
  Tensor scores() const;

  // Adds the gradient of the scale times the loss to the model's buffers. Call it once, and only
  // for a training pass.
  void backward(const Tensor& loss);

 private:
  // What a sweep through the head gives, with a row for each output.
  struct Sweep {
    Tensor losses;
    // Undefined without a scale, or if nothing before the head is trained.
    Tensor d_hidden;
  };

  // Cuts the rows of the present chunk from a tensor with a row for each output.
  using ChunkOf = std::function<Tensor(const Tensor&)>;
  // Gives a chunk's losses. With a scale, it overwrites the logits with their gradient.
  using ChunkLoss = std::function<Tensor(const Tensor& logits, const ChunkOf& chunk_of)>;

  // With gradients, it also sends those back through the head.
  Sweep sweep(bool with_gradients, const ChunkLoss& loss) const;
  Sweep sweep_labels(const Tensor& scale, const ops::RowExtras& extras, double label_smoothing,
                     double temperature) const;
  // Each output's cross-entropy, which is differentiable, and its figures as in RowExtras.
  std::pair<Tensor, Tensor> label_losses(double temperature) const;
  // In fp32; undefined if no output is shared.
  Tensor repeats() const;
  Tensor total(const Tensor& losses) const;
  // From a row for each output to one for each of its uses.
  Tensor by_use(const Tensor& rows) const;
  // From a row for each output to a sum for each sequence.
  Tensor sum_by_sequence(const Tensor& rows) const;

  const models::Model& model_;
  Examples examples_;
  arch::Layout layout_;
  std::int64_t sequences_;
  Tensor scale_;
  LabelledBatch inputs_;
  Tensor router_load_;
  // It has a row for each output.
  Tensor hidden_;
  // What `cross_entropy` has already sent back through the head.
  Tensor d_hidden_;
};

}  // namespace hone::train
