#include "worker/model/text_stack.h"

#include <numbers>

#include "worker/ops/transfer.h"

namespace hone::models {
namespace {

Tensor times_rounded(const Tensor& x, double factor) {
  return x * at::scalar_tensor(factor, x.scalar_type()).item<double>();
}

}  // namespace

TextStack::TextStack(const arch::Architecture& model, const arch::Stack& stack,
                     const Modules& modules)
    : input_(stack.text_input()),
      tokens_{&modules.at(stack.table_path()).weight->weight, input_.tokens.padding_index},
      blocks_(make_blocks(model, stack, modules)),
      ropes_(stack) {
  const Scope scope{modules, stack.path};
  if (input_.positions) positions_ = scope.embedding(*input_.positions);
  if (input_.token_types) token_types_ = scope.embedding(*input_.token_types);
  input_norm_ = scope.norm(input_.norm);
  input_dropout_ = scope.dropout(input_.dropout);
  if (const auto& inputs = input_.layer_inputs)
    layer_inputs_ = {scope.embedding(inputs->table), &scope.linear(inputs->projection),
                     scope.norm(inputs->norm)};
  final_norm_ = scope.norm(stack.final_norm);
  final_dropout_ = scope.dropout(stack.final_dropout);
}

Tensor TextStack::forward(const Batch& batch, const ImageStates& images, Slots& slots,
                          BlockRunner& runner) const {
  // A recomputed block needs it in the backward pass.
  const auto shared = std::make_shared<Batch>(batch);
  shared->plan = runner.plan();
  ropes_.fill(*shared);
  Hidden hidden{embed(*shared, images.tokens), {}};
  if (layer_inputs_) add_layer_inputs(hidden.branch, *shared, slots);
  for (std::size_t index = 0; const Block& block : blocks_) {
    hidden = runner.run(block, std::move(hidden), slots, shared);
    if (const auto update = images.updates.find(index++); update != images.updates.end())
      hidden = update->second(std::move(hidden));
  }
  const Tensor states = final_norm_ ? final_norm_->forward(hidden, *shared).out : hidden.sum();
  return ops::dropout(runner.plan(), states, final_dropout_, batch.token_keys);
}

Tensor TextStack::embed(const Batch& batch, const Tensor& images) const {
  Tensor embedded = tokens_.forward(batch.ids, batch);
  if (input_.noise_alpha > 0 && batch.token_keys.defined()) embedded = with_noise(embedded, batch);
  if (input_.scale != 1)
    embedded =
        input_.rounds_scale ? times_rounded(embedded, input_.scale) : embedded * input_.scale;
  if (images.defined()) embedded = embedded.index_copy(0, batch.image_rows, images);
  if (token_types_) embedded = embedded + token_types_->forward(batch.token_types, batch);
  if (positions_)
    embedded = embedded + positions_->forward(batch.positions + input_.first_position, batch);
  if (input_.has_sinusoids) embedded = embedded + sinusoids_for(batch);
  if (input_norm_) embedded = input_norm_->forward(embedded, batch);
  return ops::dropout(batch.plan, embedded, input_dropout_, batch.token_keys);
}

// A sequence's own length counts, whatever else is in the pass. Where transformers rounds the
// scale, that is part of the embeddings' module, and the noise comes after it.
Tensor TextStack::with_noise(const Tensor& embedded, const Batch& batch) const {
  std::vector<std::int32_t> lengths;
  for (const std::int64_t length : batch.sequences.query_lengths)
    lengths.insert(lengths.end(), length, static_cast<std::int32_t>(length));
  const double factor =
      input_.noise_alpha / std::sqrt(embedded.size(1)) / (input_.rounds_scale ? input_.scale : 1);
  return ops::with_noise(embedded,
                         ops::send_together({lengths}, embedded.device()).front().rsqrt() * factor,
                         batch.token_keys);
}

void TextStack::add_layer_inputs(const Tensor& embedded, const Batch& batch, Slots& slots) const {
  const std::int64_t width = input_.layer_inputs->norm.width;
  const Tensor projected =
      layer_inputs_->projection->forward(embedded, batch) / std::sqrt(embedded.size(1));
  const Tensor normed = layer_inputs_->norm.forward(projected.reshape({-1, width}), batch);
  const Tensor looked_up =
      times_rounded(layer_inputs_->table.forward(batch.ids, batch), std::sqrt(width));
  const Tensor all = (looked_up.view({-1, width}) + normed) / std::numbers::sqrt2;
  for (std::size_t index = 0; const Tensor& own : all.view({embedded.size(0), -1, width}).unbind(1))
    slots[{Slot::Kind::kLayerInput, index++}] = own;
}

// The table is made on the host, since its angles need fp64.
Tensor TextStack::sinusoids_for(const Batch& batch) const {
  const std::int64_t rows = std::ranges::max(batch.sequences.key_lengths);
  if (!sinusoids_.defined() || sinusoids_.size(0) < rows) {
    const Tensor& like = tokens_.table->value;
    const Tensor exponents = at::arange(0, like.size(1), 2, at::kDouble) / like.size(1);
    const Tensor angles = at::outer(at::arange(2 * rows, at::kDouble), at::pow(10'000, -exponents));
    sinusoids_ = at::cat({angles.sin(), angles.cos()}, 1)
                     .to(like.scalar_type())
                     .to(like.device(), /*non_blocking=*/true);
  }
  return sinusoids_.index_select(0, batch.positions);
}

}  // namespace hone::models
