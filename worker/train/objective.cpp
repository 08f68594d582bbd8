#include "worker/train/objective.h"

#include "data/sampler.h"
#include "worker/ops/cross_entropy.h"
#include "worker/ops/random.h"

namespace hone::train {
namespace {

double count_labels(Examples examples) {
  std::int64_t count = 0;
  for (const data::ExampleView& example : examples) count += data::count_learnt(example.labels);
  return static_cast<double>(count);
}

}  // namespace

Objective::Objective(const models::Model& model, const shapes::Layout& layout,
                     double label_smoothing)
    : model_(model), layout_(layout), label_smoothing_(label_smoothing) {}

Tensor Objective::forward_backward(Examples examples, const Tensor& loss_scale,
                                   std::uint64_t step_key) const {
  const double labels = count_labels(examples);
  const Tensor scale = (loss_scale / labels).to(at::kFloat);
  Tensor sum = at::zeros_like(loss_scale);
  std::uint64_t place = 0;
  const std::vector<data::ExampleView> sequences = data::sequences_of(examples);
  for (const Examples pass : data::split_into_passes(sequences, layout_.tokens_per_pass)) {
    BatchBuilder builder;
    for (const data::ExampleView& example : pass) {
      builder.add_example(example, ops::derive(step_key, place++));
    }
    sum += run_pass(builder, scale);
  }
  return sum / labels;
}

Tensor Objective::evaluate(Examples examples) const {
  const at::NoGradGuard no_gradients;
  Tensor sum = at::zeros({}, at::TensorOptions(model_.device()).dtype(at::kDouble));
  const std::vector<data::ExampleView> sequences = data::sequences_of(examples);
  for (const Examples pass : data::split_into_passes(sequences, layout_.tokens_per_pass)) {
    BatchBuilder builder;
    for (const data::ExampleView& example : pass) builder.add_example(example, {});
    sum += run_pass(builder, {});
  }
  return sum / count_labels(examples);
}

// The logits of all labelled tokens would be the largest tensor of a step. So each chunk of them is
// made, turned into its own gradient and sent back through the head before the next one is made.
Tensor Objective::run_pass(const BatchBuilder& builder, const Tensor& scale) const {
  const auto [batch, labels] = builder.build(model_.device());
  const Tensor hidden = model_.forward(batch, layout_);
  const bool training = scale.defined();
  const Tensor keys = training ? batch.token_keys.index_select(0, batch.output_rows) : Tensor();

  ops::Tensors losses;
  ops::Tensors d_hidden;
  for (std::int64_t first = 0; first < hidden.size(0); first += layout_.rows_per_head_chunk) {
    const auto chunk_of = [&](const Tensor& rows) {
      return rows.defined() ? rows.slice(0, first, first + layout_.rows_per_head_chunk) : rows;
    };
    const Tensor states = chunk_of(hidden.detach()).requires_grad_(hidden.requires_grad());
    const Tensor logits = model_.head().forward(states, chunk_of(keys));
    const Tensor d_logits = logits.detach();
    losses.push_back(ops::cross_entropy_(d_logits, chunk_of(labels), label_smoothing_, scale));
    if (training) logits.backward(d_logits);
    if (hidden.requires_grad()) d_hidden.push_back(states.grad());
  }
  if (hidden.requires_grad()) hidden.backward(at::cat(std::exchange(d_hidden, {})));
  return at::cat(losses).sum(at::kDouble);
}

}  // namespace hone::train
