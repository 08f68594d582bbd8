// The configs of the families that have an encoder.
#include <cmath>

#include "arch/families/config_fields.h"

namespace hone::arch {
namespace {

std::int32_t read_token(Fields& fields, const std::string& key, std::int64_t fallback,
                        std::int64_t vocab_size) {
  const std::int64_t token = fields.get(key, fallback);
  if (token < 0 || token >= vocab_size) refuse("config.json: {} cannot be {}", key, token);
  return static_cast<std::int32_t>(token);
}

ModelConfig read_bart_like(Fields& fields, std::int64_t vocab_size, std::int64_t pad_token) {
  for (const char* key : {"encoder_layerdrop", "decoder_layerdrop"}) {
    if (fields.get(key, 0.0) != 0) refuse("config.json: {} is not supported", key);
  }
  if (!fields.get("tie_word_embeddings", true))
    refuse("config.json: tie_word_embeddings must be true");
  ModelConfig config;
  config.assembly = Assembly::kBart;
  config.positions = Positions::kLearnt;
  config.vocab_size = read_size(fields, "vocab_size", vocab_size);
  config.hidden_size = read_size(fields, "d_model", 1024);
  config.intermediate_size = read_size(fields, "decoder_ffn_dim", 4096);
  config.heads = config.kv_heads = read_size(fields, "decoder_attention_heads", 16);
  config.encoder = {
      .blocks = static_cast<std::size_t>(read_size(fields, "encoder_layers", 12, kMostBlocks)),
      .heads = read_size(fields, "encoder_attention_heads", 16),
      .intermediate_size = read_size(fields, "encoder_ffn_dim", 4096),
      .vocab_size = config.vocab_size,
      .pad_token = read_token(fields, "pad_token_id", pad_token, config.vocab_size)};
  if (config.hidden_size % config.heads != 0 || config.hidden_size % config.encoder->heads != 0)
    refuse("config.json: the numbers of attention heads must divide d_model");
  config.head_dim = config.hidden_size / config.heads;
  config.context = read_size(fields, "max_position_embeddings", 1024);
  config.blocks.assign(read_size(fields, "decoder_layers", 12, kMostBlocks),
                       {.attention_scale = 1 / std::sqrt(config.head_dim)});
  config.activation = read_activation(fields, "activation_function", "gelu");
  config.norm_epsilon = 1e-5;
  config.qkv_bias = config.output_bias = config.mlp_bias = config.tied_embeddings = true;
  config.padding_index = config.encoder->pad_token;
  if (fields.get("scale_embedding", false)) config.embedding_scale = std::sqrt(config.hidden_size);
  config.embedding_dropout = config.residual_dropout = read_dropout(fields, "dropout", 0.1);
  config.attention_dropout = read_dropout(fields, "attention_dropout", 0);
  config.activation_dropout = read_dropout(fields, "activation_dropout", 0);
  config.peft_targets = {"q_proj", "v_proj"};
  return config;
}

}  // namespace

ModelConfig read_mbart(Fields& fields) { return read_bart_like(fields, 50265, 1); }

ModelConfig read_bart(Fields& fields) {
  ModelConfig config = read_bart_like(fields, 50265, 1);
  config.norms_after = true;
  config.encoder->decoder_start_token =
      read_token(fields, "decoder_start_token_id", 2, config.vocab_size);
  return config;
}

ModelConfig read_marian(Fields& fields) {
  ModelConfig config = read_bart_like(fields, 58101, 58100);
  if (config.hidden_size % 2 != 0) refuse("config.json: d_model must be even");
  config.norms_after = true;
  config.positions = Positions::kSinusoidal;
  config.encoder->shares_embeddings = fields.get("share_encoder_decoder_embeddings", true);
  if (!config.encoder->shares_embeddings)
    config.vocab_size = read_size(fields, "decoder_vocab_size", config.vocab_size);
  read_token(fields, "pad_token_id", 58100, config.vocab_size);
  config.encoder->decoder_start_token =
      read_token(fields, "decoder_start_token_id", 58100, config.vocab_size);
  return config;
}

ModelConfig read_t5(Fields& fields) {
  ModelConfig config;
  config.assembly = Assembly::kT5;
  config.overflows_fp16 = true;
  config.positions = Positions::kRelative;
  config.vocab_size = read_size(fields, "vocab_size", 32128);
  config.hidden_size = read_size(fields, "d_model", 512);
  config.intermediate_size = read_size(fields, "d_ff", 2048);
  config.heads = config.kv_heads = read_size(fields, "num_heads", 8);
  config.head_dim = read_size(fields, "d_kv", 64);
  // Nothing but custom limits T5's lengths.
  config.context = read_size(fields, "n_positions", 512);
  const std::int64_t encoder_blocks = read_size(fields, "num_layers", 6, kMostBlocks);
  config.blocks.resize(read_size(fields, "num_decoder_layers", encoder_blocks, kMostBlocks));
  const std::int32_t pad = read_token(fields, "pad_token_id", 0, config.vocab_size);
  config.encoder = {
      .blocks = static_cast<std::size_t>(encoder_blocks),
      .heads = config.heads,
      .intermediate_size = config.intermediate_size,
      .vocab_size = config.vocab_size,
      .pad_token = pad,
      .decoder_start_token = read_token(fields, "decoder_start_token_id", pad, config.vocab_size)};
  config.buckets = read_size(fields, "relative_attention_num_buckets", 32);
  config.farthest_bucket = read_size(fields, "relative_attention_max_distance", 128);
  if (config.buckets < 4 || config.farthest_bucket <= config.buckets / 2)
    refuse(
        "config.json: relative_attention_num_buckets must be at least 4, and under twice the "
        "max_distance");

  const auto form = fields.get<std::string>("feed_forward_proj", "relu");
  config.gated_mlp = fields.get("is_gated_act", form.starts_with("gated-"));
  const std::string implied = form == "gated-gelu" ? "gelu_new" : form.substr(form.find('-') + 1);
  config.activation = activation_named(fields.get("dense_act_fn", implied), "feed_forward_proj");
  config.norm_epsilon = fields.get("layer_norm_epsilon", 1e-6);
  config.tied_embeddings = fields.get("tie_word_embeddings", true);
  if (fields.get("scale_decoder_outputs", config.tied_embeddings))
    config.output_scale = 1 / std::sqrt(config.hidden_size);
  config.attention_dropout = config.embedding_dropout = config.residual_dropout =
      config.activation_dropout = read_dropout(fields, "dropout_rate", 0.1);
  config.peft_targets = {"q", "v"};
  // As in transformers.
  config.unquantised = {"wo"};
  return config;
}

}  // namespace hone::arch
