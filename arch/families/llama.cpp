// Llama, and the edits that several families make to it.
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

}  // namespace

Architecture describe_llama_like(Fields& config, const LlamaDefaults& defaults) {
  const std::int64_t width = read_size(config, "hidden_size", defaults.hidden_size);
  const std::int64_t wide = read_size(config, "intermediate_size", defaults.intermediate_size);
  const std::int64_t context = read_size(config, "max_position_embeddings", defaults.context);
  const auto norm = [&](const char* path) {
    return Norm{path, width, config.get("rms_norm_eps", defaults.norm_epsilon)};
  };
  const Mlp mlp = gated_mlp("mlp", width, wide,
                            read_activation(config, defaults.activation_key, defaults.activation));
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
          .head = Head{.is_tied = config.get("tie_word_embeddings", defaults.ties_embeddings)},
          .context = context,
          .files = FileRules{.leftovers = {"rotary_emb.inv_freq"}},
          .peft_targets = {"q_proj", "v_proj"}};
}

std::int64_t read_window(Fields& config, std::int64_t fallback) {
  const std::int64_t window =
      config.get("sliding_window", config.mentions("sliding_window") ? 0 : fallback);
  if (window < 0 || window > INT32_MAX) refuse("config.json: sliding_window cannot be {}", window);
  return window;
}

std::vector<bool> read_layer_types(Fields& config, const Stack& decoder, const std::string& type,
                                   const std::function<bool(std::size_t)>& usual) {
  const auto types = config.find<std::vector<std::string>>("layer_types");
  if (types && types->size() != decoder.blocks.size())
    refuse("config.json: layer_types does not have num_hidden_layers entries");
  std::vector<bool> has_type;
  for (std::size_t index = 0; index < decoder.blocks.size(); ++index) {
    has_type.push_back(types ? (*types)[index] == type : usual(index));
    // Older configs leave out the `full_`.
    if (types && !has_type.back() && (*types)[index] != "full_attention" &&
        (*types)[index] != "attention")
      refuse("config.json: layer_types '{}' is not supported", (*types)[index]);
  }
  return has_type;
}

std::vector<bool> apply_windows(Fields& config, Stack& decoder, std::int64_t window,
                                const std::function<bool(std::size_t)>& usually_slides) {
  std::vector<bool> slides = read_layer_types(config, decoder, "sliding_attention", usually_slides);
  for (std::size_t index = 0; index < slides.size(); ++index)
    decoder.blocks[index].op<Attention>().window = slides[index] ? window : 0;
  return slides;
}

void apply_rope_of_layers(Fields& config, Architecture& model, const std::vector<bool>& slides,
                          double full_theta, double sliding_theta) {
  std::vector<Block>& blocks = model.decoder().blocks;
  const auto read = [&](const char* type, double theta) {
    return std::make_shared<Rope>(read_rope_of_layers(
        config, type, blocks.front().op<Attention>().head_dim, model.context, {.theta = theta}));
  };
  const auto full = read("full_attention", full_theta);
  const auto sliding = read("sliding_attention", sliding_theta);
  for (std::size_t index = 0; index < blocks.size(); ++index)
    blocks[index].op<Attention>().rope = slides[index] ? sliding : full;
}

void read_attention_bias(Fields& config, Stack& decoder, bool fallback) {
  for (Block& block : decoder.blocks) {
    auto& attention = block.op<Attention>();
    attention.qkv.has_bias = attention.output.has_bias = config.get("attention_bias", fallback);
  }
}

void read_mlp_bias(Fields& config, Stack& decoder) {
  for (Block& block : decoder.blocks) {
    auto& mlp = block.op<Mlp>();
    mlp.up.has_bias = mlp.down.has_bias = config.get("mlp_bias", false);
  }
}

Norm norm_like_last(const Stack& decoder, const std::string& path,
                    std::optional<std::int64_t> width) {
  Norm norm = *decoder.final_norm;
  norm.path = path;
  norm.width = width.value_or(norm.width);
  return norm;
}

void add_head_norms(const Stack& decoder, Attention& attention) {
  attention.qk_norms = {norm_like_last(decoder, "self_attn.q_norm", attention.head_dim),
                        norm_like_last(decoder, "self_attn.k_norm", attention.head_dim)};
}

void centre_norms_on_zero(Stack& decoder) {
  decoder.final_norm->offset = 1;
  for (Block& block : decoder.blocks) {
    for (Sublayer& sublayer : block.sublayers) sublayer.before->offset = 1;
  }
}

Mlp gated_mlp(const std::string& path, std::int64_t width, std::int64_t wide,
              Activation activation) {
  return {.up = Linear{{{path + ".gate_proj", wide}, {path + ".up_proj", wide}}, width},
          .down = Linear{{{path + ".down_proj", width}}, wide},
          .activation = activation};
}

GgufRules llama_gguf() {
  return {.architecture = "llama",
          .turns_neighbours = true,
          .rope_types = {"linear", "llama3", "yarn"}};
}

Architecture describe_llama(Fields& config) {
  Architecture model = describe_llama_like(config, {});
  read_attention_bias(config, model.decoder());
  read_mlp_bias(config, model.decoder());
  model.gguf = llama_gguf();
  return model;
}

}  // namespace hone::arch
