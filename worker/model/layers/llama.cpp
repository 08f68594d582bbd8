// Llama, and the families that differ from it only by their config: Mistral, Qwen2 and Qwen3.
#include "worker/model/model.h"

namespace hone::models {
namespace {

Attention attention(const arch::ModelConfig& config, const Scope& scope, std::size_t index) {
  ops::HeadLayout layout{config.heads, config.kv_heads, config.head_dim};
  if (config.qk_norm) {
    layout.q_norm = scope.rms_norm("q_norm", config.head_dim, config.norm_epsilon).weight;
    layout.k_norm = scope.rms_norm("k_norm", config.head_dim, config.norm_epsilon).weight;
    layout.epsilon = config.norm_epsilon;
  }
  return {.qkv = scope.linear(config.hidden_size,
                              {{"q_proj", config.query_width()},
                               {"k_proj", config.key_width()},
                               {"v_proj", config.key_width()}},
                              config.qkv_bias),
          .output = scope.linear(config.query_width(), {{"o_proj", config.hidden_size}},
                                 config.output_bias),
          .layout = layout,
          .options = {config.blocks[index].attention_scale, config.blocks[index].window,
                      ops::Dropout::at(scope.path("dropout"), config.attention_dropout)}};
}

Mlp mlp(const arch::ModelConfig& config, const Scope& scope) {
  const std::int64_t wide = config.intermediate_size;
  return {.up = scope.linear(config.hidden_size, {{"gate_proj", wide}, {"up_proj", wide}},
                             config.mlp_bias),
          .down = scope.linear(wide, {{"down_proj", config.hidden_size}}, config.mlp_bias),
          .activation = config.activation,
          .gated = true};
}

}  // namespace

Stack llama_stack(const arch::ModelConfig& config, const Scope& model, std::size_t earlier_units) {
  const auto norm = [&](const Scope& scope, const std::string& name) {
    return scope.rms_norm(name, config.hidden_size, config.norm_epsilon);
  };

  Stack stack;
  stack.tokens =
      model.embedding("embed_tokens", config.vocab_size, config.hidden_size, config.padding_index);
  for (std::size_t index = 0; index < config.blocks.size(); ++index) {
    const Scope block = (model / "layers").block(index, earlier_units);
    stack.blocks.push_back({.index = index,
                            .attention_norm = norm(block, "input_layernorm"),
                            .attention = attention(config, block / "self_attn", index),
                            .mlp_norm = norm(block, "post_attention_layernorm"),
                            .mlp = mlp(config, block / "mlp")});
  }
  stack.final_norm = norm(model, "norm");
  return stack;
}

Layers assemble_llama(const arch::ModelConfig& config, Parameters& parameters,
                      std::deque<Linear>& linears) {
  return {.decoder = llama_stack(config, Scope(parameters, linears) / "model", 0)};
}

}  // namespace hone::models
