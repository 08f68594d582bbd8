// BERT, and RoBERTa and DistilBERT, which have its blocks. They are encoders, and give only scores.
#include <cmath>

#include "arch/families/config_fields.h"

namespace hone::arch {
namespace {

// The paths within a block.
struct BertPaths {
  std::array<const char*, 3> qkv;
  const char* attention_output;
  const char* attention_norm;
  const char* up;
  const char* down;
  const char* mlp_norm;
};

struct BertShape {
  std::int64_t vocab_size;
  std::int64_t width;
  std::int64_t wide;
  std::int64_t heads;
  std::int64_t blocks;
  std::int64_t positions;
  std::int32_t pad_token;
  Activation activation;
  double epsilon;
  double dropout;
  double attention_dropout;

  Norm norm(const char* path) const { return {path, width, epsilon, /*has_bias=*/true}; }
  Linear square(const char* path) const { return {{{path, width}}, width, /*has_bias=*/true}; }
};

Block bert_block(const BertShape& shape, const BertPaths& paths) {
  if (shape.width % shape.heads != 0)
    refuse("config.json: the number of attention heads must divide the width");
  const std::int64_t head_dim = shape.width / shape.heads;
  Linear qkv{.inputs = shape.width, .has_bias = true};
  for (const char* path : paths.qkv) qkv.parts.push_back({path, shape.width});
  const Attention attention{.qkv = qkv,
                            .output = shape.square(paths.attention_output),
                            .heads = shape.heads,
                            .kv_heads = shape.heads,
                            .head_dim = head_dim,
                            .scale = 1 / std::sqrt(head_dim),
                            .causal = false,
                            .dropout = Dropout{"attention.dropout", shape.attention_dropout}};
  const Mlp mlp{.up = Linear{{{paths.up, shape.wide}}, shape.width, /*has_bias=*/true},
                .down = Linear{{{paths.down, shape.width}}, shape.wide, /*has_bias=*/true},
                .activation = shape.activation};
  return {{{.op = attention,
            .after_sum = shape.norm(paths.attention_norm),
            .dropout = Dropout{paths.attention_output, shape.dropout}},
           {.op = mlp,
            .after_sum = shape.norm(paths.mlp_norm),
            .dropout = Dropout{paths.down, shape.dropout}}}};
}

Architecture describe_encoder(const BertShape& shape, const BertPaths& paths, const char* path,
                              const char* blocks_path) {
  const TokenInput input{
      .tokens =
          Embedding{"embeddings.word_embeddings", shape.vocab_size, shape.width, shape.pad_token},
      .positions = Embedding{"embeddings.position_embeddings", shape.positions, shape.width},
      .norm = shape.norm("embeddings.LayerNorm"),
      .dropout = Dropout{"embeddings.dropout", shape.dropout}};
  Architecture model{.context = shape.positions, .gives_scores = true};
  model.stacks.push_back({.path = path,
                          .blocks_path = blocks_path,
                          .input = input,
                          .blocks = std::vector(shape.blocks, bert_block(shape, paths))});
  model.files.renames = {{".LayerNorm.gamma", ".LayerNorm.weight", /*is_outdated=*/true},
                         {".LayerNorm.beta", ".LayerNorm.bias", /*is_outdated=*/true}};
  model.files.leftovers = {"embeddings.position_ids", "embeddings.token_type_ids"};
  return model;
}

void set_head(Architecture& model, ScoreHead head) {
  head.pooling = ScoreHead::Pooling::kFirst;
  head.has_bias = true;
  model.head.path = head.output_path;
  model.score_head = std::move(head);
}

BertShape read_bert_shape(Fields& config, std::int64_t usual_vocabulary, std::int64_t usual_pad) {
  refuse_unless(config, "is_decoder", false);
  refuse_unless(config, "add_cross_attention", false);
  refuse_unless(config, "position_embedding_type", "absolute");
  const std::int64_t vocab_size = read_size(config, "vocab_size", usual_vocabulary);
  return {.vocab_size = vocab_size,
          .width = read_size(config, "hidden_size", 768),
          .wide = read_size(config, "intermediate_size", 3072),
          .heads = read_size(config, "num_attention_heads", 12),
          .blocks = read_size(config, "num_hidden_layers", 12, kMostBlocks),
          .positions = read_size(config, "max_position_embeddings", 512),
          .pad_token = read_token(config, "pad_token_id", usual_pad, vocab_size),
          .activation = read_activation(config, "hidden_act", "gelu"),
          .epsilon = read_factor(config, "layer_norm_eps", 1e-12),
          .dropout = read_dropout(config, "hidden_dropout_prob", 0.1),
          .attention_dropout = read_dropout(config, "attention_probs_dropout_prob", 0.1)};
}

Architecture describe_bert_like(Fields& config, const BertShape& shape, const char* path) {
  constexpr BertPaths kPaths{{"attention.self.query", "attention.self.key", "attention.self.value"},
                             "attention.output.dense",
                             "attention.output.LayerNorm",
                             "intermediate.dense",
                             "output.dense",
                             "output.LayerNorm"};
  Architecture model = describe_encoder(shape, kPaths, path, "encoder.layer");
  model.decoder().text_input().token_types = {"embeddings.token_type_embeddings",
                                              read_size(config, "type_vocab_size", 2), shape.width};
  model.peft_targets = {"query", "value"};
  return model;
}

}  // namespace

Architecture describe_bert(Fields& config) {
  const BertShape shape = read_bert_shape(config, 30522, 0);
  Architecture model = describe_bert_like(config, shape, "bert");
  set_head(model, {.class_name = "BertForSequenceClassification",
                   .dense = shape.square("bert.pooler.dense"),
                   .dropout = Dropout{"dropout",
                                      read_dropout(config, "classifier_dropout", shape.dropout)},
                   .output_path = "classifier",
                   .saved_as = {"pooler", "classifier"}});
  model.files.other_heads = {"cls."};
  model.tokenizer = {"BertTokenizer"};
  return model;
}

Architecture describe_roberta(Fields& config) {
  const BertShape shape = read_bert_shape(config, 50265, 1);
  Architecture model = describe_bert_like(config, shape, "roberta");
  // Positions count from after the padding token's number.
  model.decoder().text_input().first_position = shape.pad_token + 1;
  model.context -= shape.pad_token + 1;
  if (model.context < 1)
    refuse("config.json: max_position_embeddings must be above pad_token_id + 1");
  const double dropout = read_dropout(config, "classifier_dropout", shape.dropout);
  set_head(model, {.class_name = "RobertaForSequenceClassification",
                   .input_dropout = Dropout{"classifier.dense", dropout},
                   .dense = shape.square("classifier.dense"),
                   .dropout = Dropout{"classifier.dropout", dropout},
                   .output_path = "classifier.out_proj",
                   .saved_as = {"classifier"}});
  model.files.other_heads = {"lm_head.", "roberta.pooler.", "pooler."};
  model.tokenizer = {"RobertaTokenizer"};
  return model;
}

// With `sinusoidal_pos_embds` too, the positions are a table in the files.
Architecture describe_distilbert(Fields& config) {
  constexpr BertPaths kPaths{{"attention.q_lin", "attention.k_lin", "attention.v_lin"},
                             "attention.out_lin",
                             "sa_layer_norm",
                             "ffn.lin1",
                             "ffn.lin2",
                             "output_layer_norm"};
  const std::int64_t vocab_size = read_size(config, "vocab_size", 30522);
  const BertShape shape{.vocab_size = vocab_size,
                        .width = read_size(config, "dim", 768),
                        .wide = read_size(config, "hidden_dim", 3072),
                        .heads = read_size(config, "n_heads", 12),
                        .blocks = read_size(config, "n_layers", 6, kMostBlocks),
                        .positions = read_size(config, "max_position_embeddings", 512),
                        .pad_token = read_token(config, "pad_token_id", 0, vocab_size),
                        .activation = read_activation(config, "activation", "gelu"),
                        .epsilon = 1e-12,
                        .dropout = read_dropout(config, "dropout", 0.1),
                        .attention_dropout = read_dropout(config, "attention_dropout", 0.1)};
  Architecture model = describe_encoder(shape, kPaths, "distilbert", "transformer.layer");
  for (Block& block : model.decoder().blocks) block.sublayer<Attention>().dropout = {};
  set_head(model, {.class_name = "DistilBertForSequenceClassification",
                   .dense = shape.square("pre_classifier"),
                   .activation = Activation::kRelu,
                   .dropout = Dropout{"dropout", read_dropout(config, "seq_classif_dropout", 0.2)},
                   .output_path = "classifier",
                   .saved_as = {"pre_classifier", "classifier"}});
  model.files.other_heads = {"vocab_transform.", "vocab_layer_norm.", "vocab_projector."};
  model.peft_targets = {"q_lin", "v_lin"};
  model.tokenizer = {"DistilBertTokenizer"};
  return model;
}

}  // namespace hone::arch
