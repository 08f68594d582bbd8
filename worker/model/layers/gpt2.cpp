// GPT-2: learnt positions, LayerNorm, an MLP without a gate, and dropout throughout.
#include "worker/model/model.h"

namespace hone::models {
namespace {

Block block(const arch::ModelConfig& config, const Scope& scope, std::size_t index) {
  const std::int64_t width = config.hidden_size;
  const std::int64_t wide = config.intermediate_size;
  const Scope attn = scope / "attn";
  const Scope mlp = scope / "mlp";
  return {
      .index = index,
      .attention_norm = scope.layer_norm("ln_1", width, config.norm_epsilon),
      .attention = {.qkv = attn.linear(width, {{"c_attn", 3 * width}}, true),
                    .output = attn.linear(width, {{"c_proj", width}}, true),
                    .layout = {config.heads, config.heads, config.head_dim},
                    .options = {.scale = config.blocks[index].attention_scale,
                                .dropout = ops::Dropout::at(attn.path("attn_dropout"),
                                                            config.attention_dropout)}},
      .mlp_norm = scope.layer_norm("ln_2", width, config.norm_epsilon),
      .mlp = {.up = mlp.linear(width, {{"c_fc", wide}}, true),
              .down = mlp.linear(wide, {{"c_proj", width}}, true),
              .activation = config.activation,
              .gated = false},
      .attention_dropout = ops::Dropout::at(attn.path("resid_dropout"), config.residual_dropout),
      .mlp_dropout = ops::Dropout::at(mlp.path("dropout"), config.residual_dropout)};
}

}  // namespace

Layers assemble_gpt2(const arch::ModelConfig& config, Parameters& parameters,
                     std::deque<Linear>& linears) {
  const Scope model = Scope(parameters, linears, /*transposed=*/true) / "transformer";
  Stack stack;
  stack.tokens = model.embedding("wte", config.vocab_size, config.hidden_size);
  stack.positions = model.embedding("wpe", config.context, config.hidden_size);
  stack.embedding_dropout = ops::Dropout::at(model.path("drop"), config.embedding_dropout);
  for (std::size_t index = 0; index < config.blocks.size(); ++index) {
    stack.blocks.push_back(block(config, (model / "h").block(index), index));
  }
  stack.final_norm = model.layer_norm("ln_f", config.hidden_size, config.norm_epsilon);
  return {.decoder = stack};
}

}  // namespace hone::models
