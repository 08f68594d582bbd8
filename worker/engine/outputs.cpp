#include "worker/engine/outputs.h"

#include <torch/csrc/autograd/autograd.h>

#include "worker/kernels/kernels.h"
#include "worker/ops/transfer.h"

namespace hone::train {

Outputs::Outputs(const Engine& engine, Examples examples, const arch::Layout& layout,
                 Options options)
    : model_(engine.model),
      examples_(examples),
      layout_(layout),
      sequences_(std::ssize(data::sequences_of(examples))),
      scale_(std::move(options.scale)) {
  BatchBuilder builder;
  builder.add_examples(examples, model_.architecture(), layout.sharing, options.step_key);
  inputs_ = builder.build(engine);
  models::Batch& batch = inputs_.batch;
  batch.sums_router_load = options.sums_router_load;
  batch.without_adapter = options.without_adapter;
  const models::Model::Output output = model_.forward(batch, engine.sharding, layout);
  batch.images.clear();
  hidden_ = output.states;
  router_load_ = output.router_load;
}

Outputs::Sweep Outputs::sweep(bool with_gradients, const ChunkLoss& loss) const {
  const at::AutoGradMode gradients(with_gradients);
  const models::Batch& batch = inputs_.batch;
  const Tensor keys =
      batch.token_keys.defined() ? batch.token_keys.index_select(0, batch.output_rows) : Tensor();
  const bool needs_d_hidden = with_gradients && hidden_.requires_grad();
  ops::Tensors losses;
  ops::Tensors d_hidden;
  for (std::int64_t first = 0; first < hidden_.size(0); first += layout_.rows_per_head_chunk) {
    const auto chunk_of = [&](const Tensor& rows) {
      return rows.defined() ? rows.detach().slice(0, first, first + layout_.rows_per_head_chunk)
                            : rows;
    };
    const Tensor states = chunk_of(hidden_).requires_grad_(needs_d_hidden);
    const Tensor logits = model_.head().forward(states, {.token_keys = chunk_of(keys),
                                                         .without_adapter = batch.without_adapter,
                                                         .plan = model_.plan()});
    const Tensor d_logits = logits.detach();
    losses.push_back(loss(d_logits, chunk_of));
    if (logits.requires_grad()) logits.backward(d_logits);
    if (needs_d_hidden) d_hidden.push_back(states.grad());
  }
  // A pass may have no label at all.
  if (losses.empty()) return {hidden_.new_zeros({0}, at::kFloat)};
  return {at::cat(losses), needs_d_hidden ? at::cat(d_hidden) : Tensor()};
}

// Dividing what goes into a cap, and the cap itself, divides what comes out.
Outputs::Sweep Outputs::sweep_labels(const Tensor& scale, const ops::RowExtras& extras,
                                     double label_smoothing, double temperature) const {
  const Tensor own_scale = scale.defined() && temperature != 1 ? scale / temperature : scale;
  return sweep(scale.defined(), [&](const Tensor& logits, const ChunkOf& chunk_of) {
    if (temperature != 1) logits.div_(temperature);
    return ops::cross_entropy_(model_.plan(), logits, chunk_of(inputs_.labels), label_smoothing,
                               own_scale, model_.architecture().head.soft_cap / temperature,
                               {chunk_of(extras.scales), chunk_of(extras.figures)});
  });
}

Tensor Outputs::repeats() const {
  return inputs_.label_repeats.defined() ? inputs_.label_repeats.to(at::kFloat) : Tensor();
}

Tensor Outputs::total(const Tensor& losses) const {
  return (inputs_.label_repeats.defined() ? losses * inputs_.label_repeats : losses)
      .sum(ops::sum_dtype(model_.plan()));
}

Tensor Outputs::cross_entropy(double label_smoothing) {
  const auto [losses, d_hidden] = sweep_labels(scale_, {.scales = repeats()}, label_smoothing, 1);
  d_hidden_ = d_hidden;
  return total(losses);
}

Outputs::Measures Outputs::measure(double label_smoothing) const {
  // For each sequence its first label, for each label its run, and for each run its sequence.
  std::vector<std::int32_t> firsts;
  std::vector<std::int32_t> runs;
  std::vector<std::int32_t> owners;
  std::vector<std::int32_t> are_turns;
  for (const data::Example& sequence : data::sequences_of(examples_)) {
    firsts.push_back(static_cast<std::int32_t>(runs.size()));
    for (const data::Turn& turn : sequence.turns()) {
      runs.insert(runs.end(), turn.answer.size(), static_cast<std::int32_t>(owners.size()));
      owners.push_back(static_cast<std::int32_t>(firsts.size() - 1));
      are_turns.push_back(turn.is_asked() ? 1 : 0);
    }
  }
  const ops::Tensors sent = ops::send_together({firsts, runs, owners, are_turns}, hidden_.device());
  const Tensor figures = hidden_.new_empty({hidden_.size(0), kernels::kLabelFigures}, at::kFloat);
  const Tensor losses = sweep_labels({}, {.figures = figures}, label_smoothing, 1).losses;
  const Tensor hits = figures.select(1, 2);
  const Tensor misses =
      hits.new_zeros(sent[2].sizes())
          .index_add_(0,
                      sent[1].index_select(
                          0, sent[0].index_select(0, inputs_.users) + inputs_.earlier_uses),
                      1 - hits.index_select(0, inputs_.used_outputs));
  const auto by_sequence = [&](const Tensor& of_runs) {
    return hits.new_zeros({sequences_}).index_add_(0, sent[2], of_runs.to(at::kFloat));
  };
  return {total(losses), sum_by_sequence(at::ones_like(hits)), sum_by_sequence(hits),
          by_sequence(sent[3]), by_sequence(sent[3] * misses.eq(0))};
}

Outputs::Divergence Outputs::divergence(const Engine& teacher, double beta, double temperature) {
  const at::NoGradGuard no_gradients;
  teacher.sharding.begin_pass(parallel::Sharding::Pass::kWithoutGradients);
  // The same examples and layout give it the same outputs, in the same order.
  const Tensor taught = Outputs(teacher, examples_, layout_, {}).hidden_;
  const ops::DivergenceOptions options{beta, temperature, model_.architecture().head.soft_cap,
                                       teacher.model.architecture().head.soft_cap};
  const Tensor row_scales = repeats();
  const auto [results, d_hidden] = sweep(scale_.defined(), [&](const Tensor& logits,
                                                               const ChunkOf& chunk_of) {
    const at::NoGradGuard frozen;
    const Tensor theirs =
        teacher.model.head().forward(chunk_of(taught), {.plan = teacher.model.plan()});
    return ops::divergence_(model_.plan(), logits, theirs, options, scale_, chunk_of(row_scales));
  });
  d_hidden_ = d_hidden;
  const ops::Tensors columns = results.view({-1, 2}).unbind(1);
  return {total(columns[0]), sum_by_sequence(columns[1])};
}

Tensor Outputs::by_use(const Tensor& rows) const {
  return rows.to(ops::sum_dtype(model_.plan())).index_select(0, inputs_.used_outputs);
}

Tensor Outputs::sum_by_sequence(const Tensor& rows) const {
  std::vector<std::int64_t> shape = rows.sizes().vec();
  shape.front() = sequences_;
  const Tensor terms = by_use(rows);
  return terms.new_zeros(shape).index_add(0, inputs_.users, terms).to(at::kFloat);
}

// A token's factor is known only in the backward pass. A trained head must then make its logits
// again. A frozen one can send each token's gradient back at once, to be scaled later.
std::pair<Tensor, Tensor> Outputs::label_losses(double temperature) const {
  // It keeps the gradients of unlikely tokens within fp16's range.
  const double boost = 256 * temperature;
  const bool trains_head = model_.head().trains();
  const bool is_eager = scale_.defined() && !trains_head;
  const Tensor figures = hidden_.new_empty({hidden_.size(0), kernels::kLabelFigures}, at::kFloat);
  const Tensor losses = ops::record({hidden_}, trains_head, [&]() -> ops::Recording {
    const Sweep first = sweep_labels(is_eager ? at::full_like(scale_, boost) : Tensor(),
                                     {.figures = figures}, 0, temperature);
    return {{first.losses}, [=, this, boosted = first.d_hidden](const ops::Tensors& d) {
              if (d[0].numel() == 0) return ops::Tensors{};
              if (is_eager) return ops::Tensors{boosted.mul_((d[0] / boost).unsqueeze(1))};
              return ops::Tensors{
                  sweep_labels(at::ones_like(scale_), {.scales = d[0].contiguous()}, 0, temperature)
                      .d_hidden};
            }};
  })[0];
  return {losses, figures};
}

Outputs::LogProbs Outputs::log_probs() const {
  const auto [losses, figures] = label_losses(1);
  const ops::Tensors sums = sum_by_sequence(figures).unbind(1);
  return {-sum_by_sequence(losses), sums[0], sums[1], sums[2]};
}

Outputs::TokenLogProbs Outputs::token_log_probs(std::int64_t width, double temperature) const {
  const auto [losses, figures] = label_losses(temperature);
  const Tensor cells = inputs_.users.to(at::kLong) * width + inputs_.earlier_uses;
  const auto table_of = [&](const Tensor& rows) {
    return rows.new_zeros({sequences_ * width})
        .index_copy(0, cells, by_use(rows).to(at::kFloat))
        .view({sequences_, width});
  };
  return {table_of(-losses), table_of(figures.select(1, 0))};
}

Tensor Outputs::scores() const {
  const Tensor counts = sum_by_sequence(hidden_.new_ones({hidden_.size(0), 1}, at::kFloat));
  const Tensor pooled = (sum_by_sequence(hidden_) / counts).to(hidden_.scalar_type());
  // With dropout nothing is shared, so each sequence has a first token of its own.
  const models::Batch& batch = inputs_.batch;
  const Tensor keys =
      batch.token_keys.defined()
          ? batch.token_keys.index_select(0, batch.sequences.query_bounds.slice(0, 0, -1))
          : Tensor();
  return model_.scores(pooled, keys);
}

void Outputs::backward(const Tensor& loss) {
  ops::Tensors roots;
  ops::Tensors gradients;
  if (d_hidden_.defined()) {
    roots.push_back(hidden_);
    gradients.push_back(std::exchange(d_hidden_, {}));
  }
  if (loss.requires_grad()) {
    roots.push_back(loss);
    gradients.push_back(scale_.to(loss.scalar_type()));
  }
  if (!roots.empty()) torch::autograd::backward(roots, gradients);
}

}  // namespace hone::train
