// ModernBERT: an encoder with rotary positions, gated MLPs, and windows that look both ways.
#include <cmath>

#include "arch/families/config_fields.h"
#include "arch/families/llama.h"

namespace hone::arch {
namespace {

Norm modernbert_norm(Fields& config, const char* path, std::int64_t width) {
  return {.path = path,
          .width = width,
          .epsilon = read_factor(config, "norm_eps", 1e-5),
          .has_bias = config.get("norm_bias", false),
          .centres = true};
}

Block modernbert_block(Fields& config, std::int64_t width) {
  const std::int64_t heads = read_size(config, "num_attention_heads", 12);
  const std::int64_t wide = read_size(config, "intermediate_size", 1152);
  if (width % heads != 0) refuse("config.json: num_attention_heads must divide hidden_size");
  const std::int64_t head_dim = width / heads;
  const bool attention_bias = config.get("attention_bias", false);
  const bool mlp_bias = config.get("mlp_bias", false);
  const double dropout = read_dropout(config, "attention_dropout", 0);
  const Attention attention{.qkv = Linear{{{"attn.Wqkv", 3 * width}}, width, attention_bias},
                            .output = Linear{{{"attn.Wo", width}}, width, attention_bias},
                            .heads = heads,
                            .kv_heads = heads,
                            .head_dim = head_dim,
                            .scale = 1 / std::sqrt(head_dim),
                            .causal = false,
                            .dropout = Dropout{"attn.dropout", dropout}};
  const Mlp mlp{.up = Linear{{{"mlp.Wi", 2 * wide}}, width, mlp_bias},
                .down = Linear{{{"mlp.Wo", width}}, wide, mlp_bias},
                .activation = read_activation(config, "hidden_activation", "gelu"),
                .dropout = Dropout{"mlp.drop", read_dropout(config, "mlp_dropout", 0)}};
  return {{{.op = attention,
            .before = modernbert_norm(config, "attn_norm", width),
            .dropout = Dropout{"attn.out_drop", dropout}},
           {.op = mlp, .before = modernbert_norm(config, "mlp_norm", width)}}};
}

void add_windows_and_rope(Fields& config, Architecture& model) {
  // Unlike in other families, it would scale the sliding layers too.
  refuse_unless(config, "rope_scaling", Json());
  const std::int64_t period = read_size(config, "global_attn_every_n_layers", 3);
  const std::vector<bool> slides =
      apply_windows(config, model.decoder(), read_size(config, "local_attention", 128) / 2 + 1,
                    [&](std::size_t index) { return index % period != 0; });
  apply_rope_of_layers(config, model, slides, config.get("global_rope_theta", 160'000.0),
                       config.get("local_rope_theta", 10'000.0));
}

ScoreHead modernbert_head(Fields& config, std::int64_t width) {
  const auto pooling = config.get<std::string>("classifier_pooling", "cls");
  if (pooling != "cls" && pooling != "mean")
    refuse("config.json: classifier_pooling must be cls or mean");
  return {.class_name = "ModernBertForSequenceClassification",
          .pooling = pooling == "cls" ? ScoreHead::Pooling::kFirst : ScoreHead::Pooling::kMean,
          .dense = Linear{{{"head.dense", width}}, width, config.get("classifier_bias", false)},
          .activation = read_activation(config, "classifier_activation", "gelu"),
          .norm = modernbert_norm(config, "head.norm", width),
          .dropout = Dropout{"drop", read_dropout(config, "classifier_dropout", 0)},
          .output_path = "classifier",
          .has_bias = true,
          .saved_as = {"head", "classifier"}};
}

}  // namespace

Architecture describe_modernbert(Fields& config) {
  const std::int64_t vocab_size = read_size(config, "vocab_size", 50368);
  const std::int64_t width = read_size(config, "hidden_size", 768);
  TokenInput input{.tokens = Embedding{"embeddings.tok_embeddings", vocab_size, width}};
  input.tokens.padding_index = read_token(config, "pad_token_id", 50283, vocab_size);
  input.norm = modernbert_norm(config, "embeddings.norm", width);
  input.dropout = Dropout{"embeddings.drop", read_dropout(config, "embedding_dropout", 0)};
  Stack stack{.path = "model", .blocks_path = "layers", .input = input};
  stack.blocks.assign(read_size(config, "num_hidden_layers", 22, kMostBlocks),
                      modernbert_block(config, width));
  stack.blocks.front().sublayer<Attention>().before.reset();
  stack.final_norm = modernbert_norm(config, "final_norm", width);

  Architecture model{.stacks = {stack}, .gives_scores = true};
  model.context = read_size(config, "max_position_embeddings", 8192);
  add_windows_and_rope(config, model);
  model.score_head = modernbert_head(config, width);
  model.head.path = model.score_head->output_path;
  model.files.other_heads = {"decoder."};
  model.peft_targets = {"Wqkv"};
  return model;
}

}  // namespace hone::arch
