// GPT-2: learnt positions, LayerNorm, an MLP without a gate, and dropout throughout.
#include <cmath>

#include "arch/families/config_fields.h"

namespace hone::arch {

Architecture describe_gpt2(Fields& config) {
  if (config.get("add_cross_attention", false))
    refuse("config.json: add_cross_attention is not supported");
  const std::int64_t width = read_size(config, "n_embd", 768);
  const std::int64_t wide = read_size(config, "n_inner", 4 * width);
  const std::int64_t heads = read_size(config, "n_head", 12);
  const std::int64_t context = read_size(config, "n_positions", 1024);
  if (width % heads != 0) refuse("config.json: n_head must divide n_embd");

  const auto linear = [](const char* path, std::int64_t inputs, std::int64_t outputs) {
    return Linear{
        .parts = {{path, outputs}}, .inputs = inputs, .has_bias = true, .transposed = true};
  };
  const auto norm = [&](const char* path) {
    return Norm{path, width, config.get("layer_norm_epsilon", 1e-5), /*has_bias=*/true};
  };
  const Attention attention{
      .qkv = linear("attn.c_attn", width, 3 * width),
      .output = linear("attn.c_proj", width, width),
      .heads = heads,
      .kv_heads = heads,
      .head_dim = width / heads,
      .scale = config.get("scale_attn_weights", true) ? 1 / std::sqrt(width / heads) : 1,
      .dropout = Dropout{"attn.attn_dropout", read_dropout(config, "attn_pdrop", 0.1)}};
  const Mlp mlp{.up = linear("mlp.c_fc", width, wide),
                .down = linear("mlp.c_proj", wide, width),
                .activation = read_activation(config, "activation_function", "gelu_new")};
  const double dropout = read_dropout(config, "resid_pdrop", 0.1);
  const Block block{
      {{.op = attention, .before = norm("ln_1"), .dropout = {"attn.resid_dropout", dropout}},
       {.op = mlp, .before = norm("ln_2"), .dropout = {"mlp.dropout", dropout}}}};

  Stack decoder{
      .path = "transformer",
      .blocks_path = "h",
      .input = TokenInput{.tokens = Embedding{"wte", read_size(config, "vocab_size", 50257), width},
                          .positions = Embedding{"wpe", context, width},
                          .dropout = Dropout{"drop", read_dropout(config, "embd_pdrop", 0.1)}},
      .blocks = std::vector(read_size(config, "n_layer", 12, kMostBlocks), block),
      .final_norm = norm("ln_f")};
  if (config.get("scale_attn_by_inverse_layer_idx", false)) {
    for (double depth = 1; Block & each : decoder.blocks) each.op<Attention>().scale /= depth++;
  }
  return {.stacks = {decoder},
          .head = Head{.is_tied = config.get("tie_word_embeddings", true)},
          .context = context,
          .tokenizer = TokenizerRules{"GPT2Tokenizer"},
          .files = FileRules{.leftovers = {".attn.bias", ".attn.masked_bias"}},
          .peft_targets = {"c_attn"}};
}

}  // namespace hone::arch
