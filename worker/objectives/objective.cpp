#include "worker/objectives/objective.h"

#include "data/examples/sampler.h"
#include "worker/ops/cross_entropy.h"
#include "worker/ops/random.h"

namespace hone::train {
namespace {

using Pass = parallel::Sharding::Pass;

std::vector<data::Hand> hands_of(Examples examples, const Engine& engine) {
  return data::deal(data::sequences_of(examples), engine.ranks().size());
}

double count_labels(Examples examples) {
  std::int64_t count = 0;
  for (const data::Example& example : examples) count += data::count_learnt(example.labels);
  return static_cast<double>(count);
}

}  // namespace

Objective::Objective(const Engine& engine, const arch::Layout& layout, double label_smoothing)
    : engine_(engine), layout_(layout), label_smoothing_(label_smoothing) {}

void Objective::expect(Examples examples) const {
  if (engine_.model.config().vision)
    engine_.images.expect(hands_of(examples, engine_)[engine_.ranks().rank()].sequences);
}

Tensor Objective::forward_backward(Examples examples, const Tensor& loss_scale,
                                   std::uint64_t step_key) const {
  const double labels = count_labels(examples);
  const Tensor scale = (loss_scale / labels).to(at::kFloat);
  const std::vector<data::Hand> hands = hands_of(examples, engine_);
  const data::Hand& own = hands[engine_.ranks().rank()];
  std::vector<Examples> passes = data::split_into_passes(own.sequences, layout_.tokens_per_pass);
  for (const data::Hand& hand : hands)
    passes.resize(std::max(
        passes.size(), data::split_into_passes(hand.sequences, layout_.tokens_per_pass).size()));

  Tensor sum = at::zeros_like(loss_scale);
  for (auto index = own.indices.begin(); const Examples& pass : passes) {
    engine_.sharding.begin_pass(&pass == &passes.back() ? Pass::kLast : Pass::kBeforeTheLast);
    BatchBuilder builder;
    for (const data::Example& example : pass)
      builder.add_example(example, ops::derive(step_key, *index++));
    if (!pass.empty()) sum += run_pass(builder, scale);
    engine_.sharding.end_pass();
  }
  engine_.ranks().device.sum(sum.view(1))();
  return sum / labels;
}

Tensor Objective::evaluate(Examples examples) const {
  const at::NoGradGuard no_gradients;
  const data::Hand own = hands_of(examples, engine_)[engine_.ranks().rank()];
  const std::vector<Examples> passes =
      data::split_into_passes(own.sequences, layout_.tokens_per_pass);
  Tensor sum = at::zeros(
      {}, at::TensorOptions(engine_.model.device()).dtype(ops::sum_dtype(engine_.model.plan())));
  if (!passes.empty()) engine_.images.expect(passes.front());
  for (std::size_t next = 1; const Examples pass : passes) {
    if (next < passes.size()) engine_.images.expect(passes[next++]);
    engine_.sharding.begin_pass(Pass::kWithoutGradients);
    BatchBuilder builder;
    for (const data::Example& example : pass) builder.add_example(example, {});
    sum += run_pass(builder, {});
  }
  engine_.sharding.serve_the_others();
  engine_.ranks().device.sum(sum.view(1))();
  return sum / count_labels(examples);
}

// The logits of all labelled tokens would be the largest tensor of a step. So each chunk of them is
// made, turned into its own gradient and sent back through the head before the next one is made.
Tensor Objective::run_pass(const BatchBuilder& builder, const Tensor& scale) const {
  const auto [batch, labels] = builder.build(engine_);
  const Tensor hidden = engine_.model.forward(batch, engine_.sharding, layout_);
  const ops::KernelPlan& plan = engine_.model.plan();
  const bool training = scale.defined();
  const Tensor keys = training ? batch.token_keys.index_select(0, batch.output_rows) : Tensor();

  ops::Tensors losses;
  ops::Tensors d_hidden;
  for (std::int64_t first = 0; first < hidden.size(0); first += layout_.rows_per_head_chunk) {
    const auto chunk_of = [&](const Tensor& rows) {
      return rows.defined() ? rows.slice(0, first, first + layout_.rows_per_head_chunk) : rows;
    };
    const Tensor states = chunk_of(hidden.detach()).requires_grad_(hidden.requires_grad());
    const Tensor logits = engine_.model.logits(states, chunk_of(keys));
    const Tensor d_logits = logits.detach();
    losses.push_back(
        ops::cross_entropy_(plan, d_logits, chunk_of(labels), label_smoothing_, scale));
    if (logits.requires_grad()) logits.backward(d_logits);
    if (hidden.requires_grad()) d_hidden.push_back(states.grad());
  }
  // A pass may have no label at all.
  if (losses.empty()) return hidden.new_zeros({}, ops::sum_dtype(plan));
  if (hidden.requires_grad()) hidden.backward(at::cat(std::exchange(d_hidden, {})));
  return at::cat(losses).sum(ops::sum_dtype(plan));
}

}  // namespace hone::train
