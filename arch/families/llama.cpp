// Llama, and Mistral, which adds a sliding window.
#include "arch/families/llama.h"

#include <cmath>

namespace hone::arch {
namespace {

Attention llama_attention(Fields& config, const LlamaDefaults& defaults, std::int64_t width,
                          std::int64_t context) {
  const std::int64_t heads = read_size(config, "num_attention_heads", defaults.heads);
  const bool null_means_all = config.mentions("num_key_value_heads");
  const std::int64_t kv_heads = read_size(
      config, "num_key_value_heads", null_means_all ? heads : defaults.kv_heads.value_or(heads));
  const std::int64_t head_dim =
      read_size(config, "head_dim", defaults.head_dim.value_or(width / heads));
  if (heads % kv_heads != 0 || head_dim % 2 != 0)
    refuse(
        "config.json: num_key_value_heads must divide num_attention_heads, and head_dim be even");
  return {.qkv = Linear{{{"self_attn.q_proj", heads * head_dim},
                         {"self_attn.k_proj", kv_heads * head_dim},
                         {"self_attn.v_proj", kv_heads * head_dim}},
                        width},
          .output = Linear{{{"self_attn.o_proj", width}}, heads * head_dim},
          .heads = heads,
          .kv_heads = kv_heads,
          .head_dim = head_dim,
          .scale = 1 / std::sqrt(head_dim),
          .rope = std::make_shared<Rope>(read_rope(config, head_dim, context, defaults.rope)),
          .dropout = Dropout{"self_attn.dropout", read_dropout(config, "attention_dropout", 0)}};
}

Embedding llama_tokens(Fields& config, const LlamaDefaults& defaults, std::int64_t width) {
  const std::int64_t rows = read_size(config, "vocab_size", defaults.vocab_size);
  auto padding = config.mentions("pad_token_id") ? config.find<std::int64_t>("pad_token_id")
                                                 : defaults.pad_token;
  if (padding && *padding < 0) *padding += rows;
  return {"embed_tokens", rows, width, padding};
}

GgufRules llama_gguf() {
  return {.architecture = "llama",
          .turns_neighbours = true,
          .rope_types = {"linear", "llama3", "yarn"}};
}

}  // namespace

Architecture describe_llama_like(Fields& config, const LlamaDefaults& defaults) {
  const std::int64_t width = read_size(config, "hidden_size", defaults.hidden_size);
  const std::int64_t wide = read_size(config, "intermediate_size", defaults.intermediate_size);
  const std::int64_t context = read_size(config, "max_position_embeddings", defaults.context);
  const auto norm = [&](const char* path) {
    return Norm{path, width, config.get("rms_norm_eps", defaults.norm_epsilon)};
  };
  const Mlp mlp{.up = Linear{{{"mlp.gate_proj", wide}, {"mlp.up_proj", wide}}, width},
                .down = Linear{{{"mlp.down_proj", width}}, wide},
                .activation = read_activation(config, "hidden_act", "silu")};
  const Block block{
      {{.op = llama_attention(config, defaults, width, context), .before = norm("input_layernorm")},
       {.op = mlp, .before = norm("post_attention_layernorm")}}};
  const Stack decoder{
      .path = "model",
      .blocks_path = "layers",
      .path_alone = "model",
      .input = TokenInput{llama_tokens(config, defaults, width)},
      .blocks =
          std::vector(read_size(config, "num_hidden_layers", defaults.layers, kMostBlocks), block),
      .final_norm = norm("norm")};
  return {.stacks = {decoder},
          .head = Head{.is_tied = config.get("tie_word_embeddings", false)},
          .context = context,
          .files = FileRules{.leftovers = {"rotary_emb.inv_freq"}},
          .peft_targets = {"q_proj", "v_proj"}};
}

std::int64_t read_window(Fields& config, std::int64_t fallback) {
  return config.get("sliding_window", config.mentions("sliding_window") ? 0 : fallback);
}

Architecture describe_llama(Fields& config) {
  Architecture model = describe_llama_like(config, {});
  for (Block& block : model.decoder().blocks) {
    auto& attention = block.op<Attention>();
    attention.qkv.has_bias = attention.output.has_bias = config.get("attention_bias", false);
    auto& mlp = block.op<Mlp>();
    mlp.up.has_bias = mlp.down.has_bias = config.get("mlp_bias", false);
  }
  model.gguf = llama_gguf();
  return model;
}

Architecture describe_mistral(Fields& config) {
  if (config.mentions("layer_types"))
    refuse("config.json: layer_types is not supported for mistral");
  Architecture model =
      describe_llama_like(config, {.intermediate_size = 14336, .kv_heads = 8, .context = 131072});
  for (Block& block : model.decoder().blocks)
    block.op<Attention>().window = read_window(config, 4096);
  model.tokenizer.ignores_named_class = true;
  model.gguf = llama_gguf();
  return model;
}

}  // namespace hone::arch
