// BART, and the families that differ from it only by their config: mBART, whose norms come first,
// and Marian, whose positions are sinusoids.
#include "worker/model/model.h"

namespace hone::models {
namespace {

// BART's tables of positions open with two rows that nothing reads.
constexpr std::int64_t kFirstPosition = 2;

Block block(const arch::ModelConfig& config, const Scope& scope, std::size_t index, bool decodes) {
  const std::int64_t width = config.hidden_size;
  const std::int64_t heads = decodes ? config.heads : config.encoder->heads;
  const std::int64_t wide = decodes ? config.intermediate_size : config.encoder->intermediate_size;
  const auto norm = [&](const char* name) {
    return scope.layer_norm(name, width, config.norm_epsilon);
  };
  const auto drop = [&](const char* site) {
    return ops::Dropout::at(scope.path(site), config.residual_dropout);
  };
  const auto options = [&](const Scope& of, bool causal) {
    return ops::AttentionOptions{
        .scale = 1 / std::sqrt(width / heads),
        .dropout = ops::Dropout::at(of.path("dropout"), config.attention_dropout),
        .causal = causal};
  };

  const Scope own = scope / "self_attn";
  Block block{
      .index = index,
      .attention_norm = norm("self_attn_layer_norm"),
      .attention = {.qkv = own.linear(
                        width, {{"q_proj", width}, {"k_proj", width}, {"v_proj", width}}, true),
                    .output = own.linear(width, {{"out_proj", width}}, true),
                    .layout = {heads, heads, width / heads},
                    .options = options(own, decodes)},
      .mlp_norm = norm("final_layer_norm"),
      .mlp = {.up = scope.linear(width, {{"fc1", wide}}, true),
              .down = scope.linear(wide, {{"fc2", width}}, true),
              .activation = config.activation,
              .gated = false,
              .dropout = ops::Dropout::at(scope.path("fc1"), config.activation_dropout)},
      .attention_dropout = drop("self_attn"),
      .mlp_dropout = drop("fc2"),
      .norms_after = config.norms_after};
  if (!decodes) return block;
  const Scope cross = scope / "encoder_attn";
  block.crossing = {
      .norm = norm("encoder_attn_layer_norm"),
      .attention = {.query = cross.linear(width, {{"q_proj", width}}, true),
                    .key_value = cross.linear(width, {{"k_proj", width}, {"v_proj", width}}, true),
                    .output = cross.linear(width, {{"out_proj", width}}, true),
                    .head_dim = width / heads,
                    .options = options(cross, false)},
      .dropout = drop("encoder_attn")};
  return block;
}

Stack stack(const arch::ModelConfig& config, const Scope& scope,
            const std::optional<Embedding>& shared, bool decodes) {
  const std::int64_t width = config.hidden_size;
  const std::int64_t rows = decodes ? config.vocab_size : config.encoder->vocab_size;
  Stack stack{
      .tokens =
          shared ? *shared : scope.embedding("embed_tokens", rows, width, config.padding_index),
      .embedding_dropout = ops::Dropout::at(scope.path("dropout"), config.embedding_dropout)};
  if (config.positions == arch::Positions::kLearnt) {
    stack.positions = scope.embedding("embed_positions", config.context + kFirstPosition, width);
    stack.first_position = kFirstPosition;
    stack.embedding_norm = scope.layer_norm("layernorm_embedding", width, config.norm_epsilon);
  }
  const std::size_t earlier = decodes ? config.encoder->blocks : 0;
  for (std::size_t index = 0; index < (decodes ? config.blocks.size() : config.encoder->blocks);
       ++index)
    stack.blocks.push_back(block(config, (scope / "layers").block(index, earlier), index, decodes));
  if (!config.norms_after)
    stack.final_norm = scope.layer_norm("layer_norm", width, config.norm_epsilon);
  return stack;
}

}  // namespace

Layers assemble_bart(const arch::ModelConfig& config, Parameters& parameters,
                     std::deque<Linear>& linears) {
  const Scope root(parameters, linears);
  const Scope model = root / "model";
  std::optional<Embedding> shared;
  if (config.encoder->shares_embeddings) {
    shared = model.embedding("shared", config.vocab_size, config.hidden_size, config.padding_index,
                             {"encoder.embed_tokens", "decoder.embed_tokens"});
  }
  return {stack(config, model / "encoder", shared, false),
          stack(config, model / "decoder", shared, true),
          root.constant("final_logits_bias", config.vocab_size)};
}

}  // namespace hone::models
