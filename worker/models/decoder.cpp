#include "worker/models/decoder.h"

#include "common/progress.h"

namespace hone::models {

Decoder::Decoder(shapes::ModelConfig config) : config_(std::move(config)) {
  const auto assemble =
      config_.assembly == shapes::Assembly::kGpt2 ? assemble_gpt2 : assemble_llama;
  layers_ = assemble(config_, parameters_, linears_);
  const Scope root(parameters_, linears_);
  head_ = config_.tied_embeddings
              ? root.tied_linear(kHeadModule, layers_.tokens)
              : root.linear(config_.hidden_size, {{kHeadModule, config_.vocab_size}}, false);
}

Tensor Decoder::forward(Batch batch, bool recompute) const {
  batch.angles = angles_at(batch.positions);
  Tensor embedded = layers_.tokens.forward(batch.ids);
  if (layers_.positions) embedded = embedded + layers_.positions->forward(batch.positions);
  embedded = ops::dropout(embedded, layers_.embedding_dropout, batch.token_keys);
  const Hidden hidden = run_blocks({embedded, {}}, batch, recompute);
  return layers_.final_norm.forward(hidden).out.index_select(0, batch.output_rows);
}

ops::Angles Decoder::angles_at(const Tensor& positions) const {
  if (!config_.rope) return {};
  if (!frequencies_.defined()) {
    frequencies_ = at::tensor(config_.rope->frequencies).to(positions.device());
  }
  const Tensor angles = at::outer(positions.to(at::kFloat), frequencies_);
  return {angles.cos() * config_.rope->amplitude, angles.sin() * config_.rope->amplitude};
}

Hidden Decoder::run_blocks(Hidden hidden, const Batch& batch, bool recompute) const {
  for (const Block& block : layers_.blocks) {
    note_progress();
    if (hidden.branch.requires_grad())
      hidden.branch.register_hook([](const Tensor&) { note_progress(); });
    if (!recompute) {
      hidden = block.forward(hidden, batch);
      continue;
    }
    const ops::Tensors outputs =
        ops::recomputed({hidden.branch, hidden.residual}, [&block, batch](const ops::Tensors& in) {
          const Hidden out = block.forward({in[0], in[1]}, batch);
          return ops::Tensors{out.branch, out.residual};
        });
    hidden = {outputs[0], outputs[1]};
  }
  return hidden;
}

KeyValueCache Decoder::make_cache(std::int64_t rows) const {
  const Tensor& like = layers_.tokens.table->weight.value;
  KeyValueCache cache;
  for (std::size_t block = 0; block < layers_.blocks.size(); ++block) {
    cache.keys.push_back(like.new_empty({rows, config_.kv_heads, config_.head_dim}));
    cache.values.push_back(at::empty_like(cache.keys.back()));
  }
  return cache;
}

}  // namespace hone::models
