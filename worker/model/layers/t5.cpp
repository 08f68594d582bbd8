// T5 and Flan-T5: RMSNorm, no biases, unscaled attention, and positions as a bias on its scores.
#include "worker/model/model.h"

namespace hone::models {
namespace {

Block block(const arch::ModelConfig& config, const Scope& scope, std::size_t index,
            const ops::RelativeBias& bias, bool decodes) {
  const std::int64_t width = config.hidden_size;
  const std::int64_t inner = config.query_width();
  const std::int64_t wide = config.intermediate_size;
  const auto norm = [&](const Scope& layer) {
    return layer.rms_norm("layer_norm", width, config.norm_epsilon);
  };
  const auto drop = [&](const Scope& at) {
    return ops::Dropout::at(at.path("dropout"), config.residual_dropout);
  };

  const Scope first = scope / "layer.0";
  const Scope last = scope / (decodes ? "layer.2" : "layer.1");
  const Scope own = first / "SelfAttention";
  const Scope mlp = last / "DenseReluDense";
  Block block{
      .index = index,
      .attention_norm = norm(first),
      .attention = {.qkv = own.linear(width, {{"q", inner}, {"k", inner}, {"v", inner}}, false),
                    .output = own.linear(inner, {{"o", width}}, false),
                    .layout = {config.heads, config.heads, config.head_dim},
                    .options = {.dropout = drop(own), .causal = decodes, .bias = bias}},
      .mlp_norm = norm(last),
      .mlp = {.up = config.gated_mlp ? mlp.linear(width, {{"wi_0", wide}, {"wi_1", wide}}, false)
                                     : mlp.linear(width, {{"wi", wide}}, false),
              .down = mlp.linear(wide, {{"wo", width}}, false),
              .activation = config.activation,
              .gated = config.gated_mlp,
              .dropout = drop(mlp)},
      .attention_dropout = drop(first),
      .mlp_dropout = drop(last)};
  if (!decodes) return block;
  const Scope middle = scope / "layer.1";
  const Scope cross = middle / "EncDecAttention";
  block.crossing = {
      .norm = norm(middle),
      .attention = {.query = cross.linear(width, {{"q", inner}}, false),
                    .key_value = cross.linear(width, {{"k", inner}, {"v", inner}}, false),
                    .output = cross.linear(inner, {{"o", width}}, false),
                    .head_dim = config.head_dim,
                    .options = {.dropout = drop(cross), .causal = false}},
      .dropout = drop(middle)};
  return block;
}

Stack stack(const arch::ModelConfig& config, const Scope& scope, const Embedding& shared,
            bool decodes) {
  // It lies under the first block's name, and serves them all.
  const Embedding table = scope.embedding("block.0.layer.0.SelfAttention.relative_attention_bias",
                                          config.buckets, config.heads);
  const ops::RelativeBias bias{&table.table->weight, config.farthest_bucket};
  Stack stack{
      .tokens = shared,
      .embedding_dropout = ops::Dropout::at(scope.path("embed_tokens"), config.embedding_dropout),
      .final_norm = scope.rms_norm("final_layer_norm", config.hidden_size, config.norm_epsilon),
      .final_dropout = ops::Dropout::at(scope.path("dropout"), config.residual_dropout)};
  const std::size_t earlier = decodes ? config.encoder->blocks : 0;
  for (std::size_t index = 0; index < (decodes ? config.blocks.size() : config.encoder->blocks);
       ++index)
    stack.blocks.push_back(
        block(config, (scope / "block").block(index, earlier), index, bias, decodes));
  return stack;
}

}  // namespace

Layers assemble_t5(const arch::ModelConfig& config, Parameters& parameters,
                   std::deque<Linear>& linears) {
  const Scope root(parameters, linears);
  const Embedding shared = root.embedding("shared", config.vocab_size, config.hidden_size, {},
                                          {"encoder.embed_tokens", "decoder.embed_tokens"});
  return {stack(config, root / "encoder", shared, false),
          stack(config, root / "decoder", shared, true)};
}

}  // namespace hone::models
