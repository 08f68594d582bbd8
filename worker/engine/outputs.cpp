#include "worker/engine/outputs.h"

#include <torch/csrc/autograd/autograd.h>

#include "worker/ops/cross_entropy.h"
#include "worker/ops/random.h"

namespace hone::train {

Outputs::Outputs(const Engine& engine, Examples examples, const arch::Layout& layout,
                 std::optional<Training> training, bool sums_router_load)
    : model_(engine.model), rows_per_chunk_(layout.rows_per_head_chunk) {
  BatchBuilder builder;
  for (const data::Example& example : examples)
    builder.add_example(example, training
                                     ? std::optional(ops::derive(training->step_key, example.index))
                                     : std::nullopt);
  auto [batch, labels] = builder.build(engine);
  batch.sums_router_load = sums_router_load;
  const models::Model::Output output = model_.forward(batch, engine.sharding, layout);
  hidden_ = output.states;
  router_load_ = output.router_load;
  labels_ = labels;
  if (!training) return;
  scale_ = std::move(training->scale);
  keys_ = batch.token_keys.index_select(0, batch.output_rows);
}

template <class Body>
void Outputs::for_each_chunk(const Tensor& states, const Body& body) const {
  for (std::int64_t first = 0; first < states.size(0); first += rows_per_chunk_) {
    const auto chunk_of = [&](const Tensor& rows) {
      return rows.defined() ? rows.slice(0, first, first + rows_per_chunk_) : rows;
    };
    body(chunk_of(states), chunk_of(labels_), chunk_of(keys_));
  }
}

Tensor Outputs::cross_entropy(double label_smoothing) {
  const ops::KernelPlan& plan = model_.plan();
  ops::Tensors losses;
  for_each_chunk(
      hidden_.detach(), [&](const Tensor& states, const Tensor& labels, const Tensor& keys) {
        const Tensor logits =
            model_.uncapped_logits(states.requires_grad_(hidden_.requires_grad()), keys);
        const Tensor d_logits = logits.detach();
        losses.push_back(ops::cross_entropy_(plan, d_logits, labels, label_smoothing, scale_,
                                             model_.architecture().head.soft_cap));
        if (logits.requires_grad()) logits.backward(d_logits);
        if (hidden_.requires_grad()) d_hidden_.push_back(states.grad());
      });
  // A pass may have no label at all.
  return losses.empty() ? hidden_.new_zeros({}, ops::sum_dtype(plan))
                        : at::cat(losses).sum(ops::sum_dtype(plan));
}

Tensor Outputs::log_probs() const {
  ops::Tensors chunks = {hidden_.new_zeros({0}, at::kFloat)};
  for_each_chunk(hidden_, [&](const Tensor& states, const Tensor& labels, const Tensor& keys) {
    const auto picked = [&model = model_, labels, keys](const ops::Tensors& inputs) {
      const Tensor all = model.logits(inputs[0], keys).log_softmax(1, at::kFloat);
      return ops::Tensors{all.gather(1, labels.to(at::kLong).unsqueeze(1)).squeeze(1)};
    };
    chunks.push_back(
        (scale_.defined() ? ops::recomputed({states}, picked) : picked({states})).front());
  });
  return at::cat(chunks);
}

void Outputs::backward(const Tensor& loss) {
  ops::Tensors roots;
  ops::Tensors gradients;
  if (!d_hidden_.empty()) {
    roots.push_back(hidden_);
    gradients.push_back(at::cat(std::exchange(d_hidden_, {})));
  }
  if (loss.requires_grad()) {
    roots.push_back(loss);
    gradients.push_back(scale_.to(loss.scalar_type()));
  }
  if (!roots.empty()) torch::autograd::backward(roots, gradients);
}

}  // namespace hone::train
