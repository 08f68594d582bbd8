// BART, whose norms follow each sum with the residual; mBART, whose norms come first; and Marian,
// which is BART with sinusoids for positions.
#include <cmath>

#include "arch/families/config_fields.h"

namespace hone::arch {
namespace {

// The tables of positions open with two rows that nothing reads.
constexpr std::int64_t kFirstPosition = 2;

struct BartVariant {
  std::int64_t vocab_size = 50265;
  std::int64_t pad_token = 1;
  bool norms_first = false;
  bool has_sinusoids = false;
};

Norm bart_norm(const char* path, std::int64_t width) {
  return {path, width, 1e-5, /*has_bias=*/true};
}

Block bart_block(Fields& config, const BartVariant& variant, Role role, std::int64_t width) {
  const std::string side = name_of(role);
  const std::int64_t heads = read_size(config, side + "_attention_heads", 16);
  const std::int64_t wide = read_size(config, side + "_ffn_dim", 4096);
  if (width % heads != 0) refuse("config.json: the numbers of attention heads must divide d_model");
  const double scale = 1 / std::sqrt(width / heads);
  const double attention_dropout = read_dropout(config, "attention_dropout", 0);

  const auto square = [&](std::initializer_list<const char*> paths) {
    Linear linear{.inputs = width, .has_bias = true};
    for (const char* path : paths) linear.parts.push_back({path, width});
    return linear;
  };
  Block block;
  const auto add = [&](Op op, const char* norm, const char* dropout) {
    Sublayer sublayer{.op = std::move(op),
                      .dropout = Dropout{dropout, read_dropout(config, "dropout", 0.1)}};
    (variant.norms_first ? sublayer.before : sublayer.after_sum) = bart_norm(norm, width);
    block.sublayers.push_back(std::move(sublayer));
  };
  add(Attention{.qkv = square({"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"}),
                .output = square({"self_attn.out_proj"}),
                .heads = heads,
                .kv_heads = heads,
                .head_dim = width / heads,
                .scale = scale,
                .causal = role == Role::kDecoder,
                .dropout = {"self_attn.dropout", attention_dropout}},
      "self_attn_layer_norm", "self_attn");
  if (role == Role::kDecoder) {
    add(CrossAttention{.query = square({"encoder_attn.q_proj"}),
                       .key_value = square({"encoder_attn.k_proj", "encoder_attn.v_proj"}),
                       .output = square({"encoder_attn.out_proj"}),
                       .heads = heads,
                       .head_dim = width / heads,
                       .scale = scale,
                       .dropout = {"encoder_attn.dropout", attention_dropout}},
        "encoder_attn_layer_norm", "encoder_attn");
  }
  add(Mlp{.up = Linear{{{"fc1", wide}}, width, /*has_bias=*/true},
          .down = Linear{{{"fc2", width}}, wide, /*has_bias=*/true},
          .activation = read_activation(config, "activation_function", "gelu"),
          .dropout = Dropout{"fc1", read_dropout(config, "activation_dropout", 0)}},
      "final_layer_norm", "fc2");
  return block;
}

Stack bart_stack(Fields& config, const BartVariant& variant, Role role, const Embedding& tokens,
                 std::int64_t context) {
  const std::string side = name_of(role);
  if (config.get(side + "_layerdrop", 0.0) != 0)
    refuse("config.json: {}_layerdrop is not supported", side);
  const std::int64_t width = tokens.width;
  TokenInput input{.tokens = tokens,
                   .shared_as = "model.shared",
                   .scale = config.get("scale_embedding", false) ? std::sqrt(width) : 1,
                   .has_sinusoids = variant.has_sinusoids,
                   .dropout = Dropout{"dropout", read_dropout(config, "dropout", 0.1)}};
  if (!variant.has_sinusoids) {
    input.positions = {"embed_positions", context + kFirstPosition, width};
    input.first_position = kFirstPosition;
    input.norm = bart_norm("layernorm_embedding", width);
  }
  Stack stack{.role = role,
              .path = "model." + side,
              .blocks_path = "layers",
              .input = input,
              .blocks = std::vector(read_size(config, side + "_layers", 12, kMostBlocks),
                                    bart_block(config, variant, role, width))};
  if (variant.norms_first) stack.final_norm = bart_norm("layer_norm", width);
  return stack;
}

Architecture describe_bart_like(Fields& config, const BartVariant& variant) {
  if (!config.get("tie_word_embeddings", true))
    refuse("config.json: tie_word_embeddings must be true");
  const std::int64_t vocab_size = read_size(config, "vocab_size", variant.vocab_size);
  const std::int32_t pad = read_token(config, "pad_token_id", variant.pad_token, vocab_size);
  const std::int64_t context = read_size(config, "max_position_embeddings", 1024);
  const Embedding tokens{"embed_tokens", vocab_size, read_size(config, "d_model", 1024), pad};
  return {.stacks = {bart_stack(config, variant, Role::kEncoder, tokens, context),
                     bart_stack(config, variant, Role::kDecoder, tokens, context)},
          .head = Head{.is_tied = true, .bias = BareTensor{"final_logits_bias", {1, vocab_size}}},
          .context = context,
          .seq2seq = Seq2SeqTokens{pad},
          // Told that the head is not tied, transformers would look for three tables. It leaves a
          // head alone that differs from them.
          .files = FileRules{.leftovers = {"coder.version"}, .saves_tying = false},
          .peft_targets = {"q_proj", "v_proj"}};
}

}  // namespace

Architecture describe_bart(Fields& config) {
  Architecture model = describe_bart_like(config, {});
  model.seq2seq->decoder_start_token =
      read_token(config, "decoder_start_token_id", 2, model.vocab_size());
  model.tokenizer = {"BartTokenizer"};
  return model;
}

Architecture describe_mbart(Fields& config) {
  Architecture model = describe_bart_like(config, {.norms_first = true});
  model.tokenizer = {"MBartTokenizer"};
  return model;
}

Architecture describe_marian(Fields& config) {
  constexpr std::int64_t kPad = 58100;
  Architecture model = describe_bart_like(
      config, {.vocab_size = kPad + 1, .pad_token = kPad, .has_sinusoids = true});
  if (model.decoder().width() % 2 != 0) refuse("config.json: d_model must be even");
  if (!config.get("share_encoder_decoder_embeddings", true)) {
    for (Stack& stack : model.stacks) stack.text_input().shared_as.reset();
    const std::int64_t rows = read_size(config, "decoder_vocab_size", model.vocab_size());
    model.decoder().text_input().tokens.rows = rows;
    model.head.bias->shape = {1, rows};
  }
  model.seq2seq = {read_token(config, "pad_token_id", kPad, model.vocab_size()),
                   read_token(config, "decoder_start_token_id", kPad, model.vocab_size())};
  model.files.leftovers.emplace_back("embed_positions.weight");
  return model;
}

}  // namespace hone::arch
