#include "worker/model/model.h"

#include <map>

namespace hone::models {

Model::Model(arch::ModelConfig config) : config_(std::move(config)) {
  using enum arch::Assembly;
  static const std::map kAssemblies = {
      std::pair(kBart, &assemble_bart), std::pair(kGpt2, &assemble_gpt2),
      std::pair(kLlama, &assemble_llama), std::pair(kLlava, &assemble_llava),
      std::pair(kT5, &assemble_t5)};
  layers_ = kAssemblies.at(config_.assembly)(config_, parameters_, linears_);
  const Scope root(parameters_, linears_);
  Linear* head =
      config_.tied_embeddings
          ? root.tied_linear(arch::kHeadModule, layers_.decoder.tokens)
          : root.linear(config_.hidden_size, {{arch::kHeadModule, config_.vocab_size}}, false);
  head->projection.bias = layers_.logit_bias;
  head->projection.is_head = true;
  head_ = head;
}

Tensor Model::forward(const Batch& batch, BlockHooks& hooks, const arch::Layout& layout) const {
  BlockRunner runner(plan(), layout, hooks);
  // Every block reads it, so none may take the room after its rows for wide_lora.
  const Tensor encoded =
      batch.source ? run_stack(*layers_.encoder, *batch.source, {}, runner).contiguous() : Tensor();
  const Tensor states =
      run_stack(layers_.decoder, batch, encoded, runner).index_select(0, batch.output_rows);
  return config_.output_scale == 1 ? states : states * config_.output_scale;
}

ops::Angles Model::angles_at(const Tensor& positions) const {
  if (!config_.rope) return {};
  if (!frequencies_.defined()) {
    frequencies_ = at::tensor(config_.rope->frequencies).to(positions.device());
  }
  const Tensor angles = at::outer(positions.to(at::kFloat), frequencies_);
  return {angles.cos() * config_.rope->amplitude, angles.sin() * config_.rope->amplitude};
}

// The table is made on the host, since its angles need fp64.
Tensor Model::sinusoids_for(const Batch& batch) const {
  const std::int64_t rows = std::ranges::max(batch.sequences.key_lengths);
  if (!sinusoids_.defined() || sinusoids_.size(0) < rows) {
    const Tensor exponents =
        at::arange(0, config_.hidden_size, 2, at::kDouble) / config_.hidden_size;
    const Tensor angles = at::outer(at::arange(2 * rows, at::kDouble), at::pow(10'000, -exponents));
    sinusoids_ =
        at::cat({angles.sin(), angles.cos()}, 1).to(dtype()).to(device(), /*non_blocking=*/true);
  }
  return sinusoids_.index_select(0, batch.positions);
}

Tensor Model::embed(const Stack& stack, const Batch& batch, BlockRunner& runner) const {
  Tensor embedded = stack.tokens.forward(batch.ids, batch);
  if (!batch.images.empty()) {
    const bool trains_tower = parameters_.trains(arch::Component::kTower);
    embedded = embedded.index_copy(0, batch.image_rows.to(at::kLong),
                                   layers_.images->embed(batch.images, trains_tower, runner));
  }
  if (config_.embedding_scale != 1) embedded = embedded * config_.embedding_scale;
  if (stack.positions)
    embedded = embedded + stack.positions->forward(batch.positions + stack.first_position, batch);
  if (config_.positions == arch::Positions::kSinusoidal) embedded = embedded + sinusoids_for(batch);
  if (stack.embedding_norm) embedded = stack.embedding_norm->forward({embedded, {}}, batch).out;
  return ops::dropout(batch.plan, embedded, stack.embedding_dropout, batch.token_keys);
}

Tensor Model::run_stack(const Stack& stack, const Batch& given, const Tensor& encoded,
                        BlockRunner& runner) const {
  // A recomputed block needs it in the backward pass.
  const auto batch = std::make_shared<Batch>(given);
  batch->plan = plan();
  batch->angles = angles_at(batch->positions);
  Hidden hidden{embed(stack, *batch, runner), {}};
  for (const Block& block : stack.blocks)
    hidden = runner.run(block, std::move(hidden), encoded, batch);
  if (!stack.final_norm) return hidden.branch;
  return ops::dropout(plan(), stack.final_norm->forward(hidden, *batch).out, stack.final_dropout,
                      batch->token_keys);
}

void Model::reserve(KeyValueCache& cache, std::int64_t rows) const {
  const Tensor& like = layers_.decoder.tokens.table->weight.value;
  for (std::vector<Tensor>* blocks : {&cache.keys, &cache.values}) {
    blocks->resize(layers_.decoder.blocks.size());
    for (Tensor& held : *blocks) {
      const std::int64_t had = held.defined() ? held.size(0) : 0;
      if (had >= rows) continue;
      const Tensor larger =
          like.new_empty({std::max(rows, had * 3 / 2), config_.kv_heads, config_.head_dim});
      if (had > 0) larger.narrow(0, 0, had).copy_(held);
      held = larger;
    }
  }
}

}  // namespace hone::models
