// T5 and Flan-T5: RMSNorm, no biases, unscaled attention, and positions as a bias on its scores.
#include <cmath>

#include "arch/families/config_fields.h"

namespace hone::arch {
namespace {

struct T5Sizes {
  std::int64_t vocab_size;
  std::int64_t width;
  std::int64_t heads;
  std::int64_t head_dim;
  double epsilon;
  double dropout;
};

Mlp t5_mlp(Fields& config, const T5Sizes& sizes, const std::string& path) {
  const std::int64_t wide = read_size(config, "d_ff", 2048);
  const auto form = config.get<std::string>("feed_forward_proj", "relu");
  const std::string implied = form == "gated-gelu" ? "gelu_new" : form.substr(form.find('-') + 1);
  Mlp mlp{.up = Linear{{{path + "wi", wide}}, sizes.width},
          .down = Linear{{{path + "wo", sizes.width}}, wide},
          .activation = activation_named(config.get("dense_act_fn", implied), "feed_forward_proj"),
          .dropout = {path + "dropout", sizes.dropout}};
  if (config.get("is_gated_act", form.starts_with("gated-")))
    mlp.up.parts = {{path + "wi_0", wide}, {path + "wi_1", wide}};
  return mlp;
}

Block t5_block(Fields& config, const T5Sizes& sizes, Role role) {
  const std::int64_t inner = sizes.heads * sizes.head_dim;
  Block block;
  // Each sublayer lies under its own number.
  const auto next = [&](const char* name) {
    return fmt::format("layer.{}.{}", block.sublayers.size(), name);
  };
  const auto add = [&](Op op) {
    block.sublayers.push_back({.op = std::move(op),
                               .before = Norm{next("layer_norm"), sizes.width, sizes.epsilon},
                               .dropout = {next("dropout"), sizes.dropout}});
  };
  const std::string own = next("SelfAttention.");
  add(Attention{.qkv = {{{own + "q", inner}, {own + "k", inner}, {own + "v", inner}}, sizes.width},
                .output = {{{own + "o", sizes.width}}, inner},
                .heads = sizes.heads,
                .kv_heads = sizes.heads,
                .head_dim = sizes.head_dim,
                .causal = role == Role::kDecoder,
                .has_relative_bias = true,
                .dropout = {own + "dropout", sizes.dropout}});
  if (role == Role::kDecoder) {
    const std::string cross = next("EncDecAttention.");
    add(CrossAttention{.query = {{{cross + "q", inner}}, sizes.width},
                       .key_value = {{{cross + "k", inner}, {cross + "v", inner}}, sizes.width},
                       .output = {{{cross + "o", sizes.width}}, inner},
                       .heads = sizes.heads,
                       .head_dim = sizes.head_dim,
                       .dropout = {cross + "dropout", sizes.dropout}});
  }
  add(t5_mlp(config, sizes, next("DenseReluDense.")));
  return block;
}

Stack t5_stack(Fields& config, const T5Sizes& sizes, Role role, std::int64_t blocks) {
  const std::int64_t buckets = read_size(config, "relative_attention_num_buckets", 32);
  const std::int64_t farthest = read_size(config, "relative_attention_max_distance", 128);
  if (buckets < 4 || farthest <= buckets / 2)
    refuse(
        "config.json: relative_attention_num_buckets must be at least 4, and under twice the "
        "max_distance");
  // It lies under the first block's name, and serves them all.
  const Embedding bias{"block.0.layer.0.SelfAttention.relative_attention_bias", buckets,
                       sizes.heads};
  return {.role = role,
          .path = name_of(role),
          .blocks_path = "block",
          .input = TokenInput{.tokens = {"embed_tokens", sizes.vocab_size, sizes.width},
                              .shared_as = "shared",
                              .dropout = {"embed_tokens", sizes.dropout}},
          .relative_bias = RelativeBias{bias, farthest},
          .blocks = std::vector(blocks, t5_block(config, sizes, role)),
          .final_norm = Norm{"final_layer_norm", sizes.width, sizes.epsilon},
          .final_dropout = Dropout{"dropout", sizes.dropout}};
}

}  // namespace

Architecture describe_t5(Fields& config) {
  const T5Sizes sizes{.vocab_size = read_size(config, "vocab_size", 32128),
                      .width = read_size(config, "d_model", 512),
                      .heads = read_size(config, "num_heads", 8),
                      .head_dim = read_size(config, "d_kv", 64),
                      .epsilon = config.get("layer_norm_epsilon", 1e-6),
                      .dropout = read_dropout(config, "dropout_rate", 0.1)};
  const std::int64_t encoder_blocks = read_size(config, "num_layers", 6, kMostBlocks);
  const std::int64_t decoder_blocks =
      read_size(config, "num_decoder_layers", encoder_blocks, kMostBlocks);
  const std::int32_t pad = read_token(config, "pad_token_id", 0, sizes.vocab_size);
  const bool is_tied = config.get("tie_word_embeddings", true);
  const bool scales = config.get("scale_decoder_outputs", is_tied);
  return {.stacks = {t5_stack(config, sizes, Role::kEncoder, encoder_blocks),
                     t5_stack(config, sizes, Role::kDecoder, decoder_blocks)},
          .head = Head{.is_tied = is_tied, .input_scale = scales ? 1 / std::sqrt(sizes.width) : 1},
          // Nothing but custom limits T5's lengths.
          .context = read_size(config, "n_positions", 512),
          .seq2seq = Seq2SeqTokens{pad, read_token(config, "decoder_start_token_id", pad,
                                                   sizes.vocab_size)},
          .tokenizer = TokenizerRules{"T5Tokenizer"},
          .files = FileRules{.leftovers = {"EncDecAttention.relative_attention_bias.weight"},
                             .config_additions = {{"scale_decoder_outputs", scales}}},
          .peft_targets = {"q", "v"},
          .overflows_fp16 = true,
          .unquantised = {"wo"}};
}

}  // namespace hone::arch
