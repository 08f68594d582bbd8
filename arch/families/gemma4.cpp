// Gemma 4. Its full layers have wider heads than its sliding ones. A model may also give each block
// an embedding of its own, let its last blocks read earlier ones' keys, or have experts beside each
// MLP.
#include <absl/strings/numbers.h>

#include <cmath>

#include "arch/families/gemma.h"
#include "arch/families/gemma_vision.h"
#include "arch/families/mixture.h"
#include "arch/families/multimodal.h"

namespace hone::arch {
namespace {

struct Gemma4Defaults {
  std::int64_t context;
  std::int64_t window;
  std::int64_t layer_input_width;
};

// `per_layer_config` by block, or what transformers makes it from.
std::vector<Json> read_overrides(Fields& config, const std::vector<bool>& slides) {
  std::vector overrides(slides.size(), Json::object());
  const auto given = config.find<std::map<std::string, Json>>("per_layer_config");
  if (config.mentions("per_layer_config")) {
    for (const auto& [key, settings] : given.value_or(std::map<std::string, Json>())) {
      std::size_t index = 0;
      if (!absl::SimpleAtoi(key, &index) || index >= slides.size() || !settings.is_object())
        refuse("config.json: per_layer_config must have objects by their layers' numbers");
      overrides[index] = settings;
    }
    return overrides;
  }
  Json full = {{"head_dim", config.get("global_head_dim", Json(512))}};
  if (config.get("attention_k_eq_v", false))
    full["num_key_value_heads"] = config.get("num_global_key_value_heads", Json());
  for (std::size_t index = 0; index < slides.size(); ++index) {
    if (!slides[index]) overrides[index] = full;
  }
  return overrides;
}

void resize_heads(Attention& attention, Fields overrides) {
  attention.head_dim = read_size(overrides, "head_dim", attention.head_dim);
  attention.kv_heads = read_size(overrides, "num_key_value_heads", attention.kv_heads);
  overrides.refuse_unread();
  if (attention.heads % attention.kv_heads != 0)
    refuse("config.json: num_key_value_heads must divide num_attention_heads");
  for (Linear::Part& part : attention.qkv.parts) part.outputs = attention.key_width();
  attention.qkv.parts.front().outputs = attention.output.inputs = attention.query_width();
}

void describe_attention(Fields& config, Architecture& model, const std::vector<bool>& slides) {
  const Json proportional = {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}};
  const std::vector<Json> overrides = read_overrides(config, slides);
  Stack& decoder = model.decoder();
  std::map<bool, const Attention*> first_of_type;
  for (std::size_t index = 0; index < slides.size(); ++index) {
    auto& attention = decoder.blocks[index].op<Attention>();
    resize_heads(attention, {overrides[index], "config.json: per_layer_config"});
    add_head_norms(decoder, attention);
    attention.scale = 1;
    attention.norms_values = true;
    attention.values_are_keys = !slides[index] && config.get("attention_k_eq_v", false);
    if (attention.values_are_keys) attention.qkv.parts.pop_back();

    const Attention& first = *first_of_type.emplace(slides[index], &attention).first->second;
    if (first.head_dim != attention.head_dim || first.kv_heads != attention.kv_heads)
      refuse("config.json: per_layer_config must give the layers of one type the same heads");
    attention.rope = &first != &attention
                         ? first.rope
                         : std::make_shared<Rope>(read_rope_of_layers(
                               config, slides[index] ? "sliding_attention" : "full_attention",
                               attention.head_dim, model.context,
                               slides[index] ? RopeDialect() : RopeDialect{1e6, proportional}));
  }
}

// A block from `first` on reads the last one before that of its own type.
void share_keys(Architecture& model, const std::vector<bool>& slides, std::size_t first) {
  Stack& decoder = model.decoder();
  std::map<bool, std::size_t> lenders;
  for (std::size_t index = 0; index < first; ++index) lenders[slides[index]] = index;
  for (std::size_t index = first; index < slides.size(); ++index) {
    if (!lenders.contains(slides[index]))
      refuse("config.json: num_kv_shared_layers leaves layer {} no keys to share", index);
    const std::size_t lender = lenders.at(slides[index]);
    auto& attention = decoder.blocks[index].op<Attention>();
    attention.borrows_keys = decoder.blocks[lender].op<Attention>().lends_keys = lender;
    attention.qkv.parts.resize(1);
    attention.norms_values = attention.values_are_keys = false;
    // Published files have them all the same.
    for (const char* unused : {"k_proj", "v_proj", "k_norm"})
      model.files.carried.push_back(
          fmt::format("{}.self_attn.{}.", decoder.block_path(index), unused));
  }
}

void add_experts(Fields& config, const Stack& decoder, Sublayer& sublayer) {
  const Mlp mlp = std::get<Mlp>(sublayer.op);
  const MixtureSizes sizes{read_size(config, "num_experts", 0, 4096),
                           read_size(config, "top_k_experts", 0),
                           read_size(config, "moe_intermediate_size", 0)};
  Experts experts = experts_like(mlp, sizes, "experts", "router.proj");
  Router& router = experts.router;
  router.is_linear_layer = true;
  router.norm_weight = {"router.scale", {decoder.width()}};
  router.norm_epsilon = decoder.final_norm->epsilon;
  router.scale = 1 / std::sqrt(decoder.width());
  router.expert_scales = {"router.per_expert_scale", {sizes.experts}};
  experts.before = norm_like_last(decoder, "pre_feedforward_layernorm_2");
  experts.after = norm_like_last(decoder, "post_feedforward_layernorm_2");
  experts.shared = {mlp, std::exchange(sublayer.before, std::nullopt),
                    norm_like_last(decoder, "post_feedforward_layernorm_1")};
  sublayer.op = experts;
}

void add_layer_inputs(Fields& config, Stack& decoder, std::int64_t narrow) {
  TokenInput& input = decoder.text_input();
  const std::int64_t all = narrow * std::ssize(decoder.blocks);
  const std::int64_t rows = read_size(config, "vocab_size_per_layer_input", 262144);
  if (rows < input.tokens.rows)
    refuse("config.json: vocab_size_per_layer_input is less than vocab_size");
  input.layer_inputs = {Embedding{"embed_tokens_per_layer", rows, all, input.tokens.padding_index},
                        Linear{{{"per_layer_model_projection", all}}, decoder.width()},
                        norm_like_last(decoder, "per_layer_projection_norm", narrow)};
  for (std::size_t index = 0; Block & block : decoder.blocks) {
    const Mlp mlp{.up = Linear{{{"per_layer_input_gate", narrow}}, decoder.width()},
                  .down = Linear{{{"per_layer_projection", decoder.width()}}, narrow},
                  .activation = block.op<Mlp>().activation,
                  .layer_input = index++};
    block.sublayers.push_back(
        {.op = mlp, .after = norm_like_last(decoder, "post_per_layer_input_norm")});
  }
}

// `first` is the first block that borrows its keys.
GgufRules gemma4_gguf(const Stack& decoder, const std::vector<bool>& slides, std::size_t first) {
  const std::optional<LayerInputs>& inputs = decoder.text_input().layer_inputs;
  GgufRules rules{.architecture = "gemma4",
                  .activation = Activation::kGeluTanh,
                  .windows = GgufRules::Windows::kAny,
                  .rope_types = {"proportional"},
                  .scales_sliding_rope = false,
                  .pieces_by_merges = "gemma4"};
  for (const std::string name : {"ffn_gate", "ffn_up", "ffn_down"})
    rules.renames[name + "_shexp"] = name;
  rules.settings = {{"attention.shared_kv_layers", slides.size() - first},
                    {"embedding_length_per_layer_input", inputs ? inputs->norm.width : 0}};
  rules.shown_tokens = {"<|channel>",       "<channel|>",       "<|tool_call>", "<tool_call|>",
                        "<|tool_response>", "<tool_response|>", "<|\"|>"};
  rules.require(first == slides.size() || (first > 1 && slides[first - 2] && !slides[first - 1]),
                "with a sliding and then a full layer before its num_kv_shared_layers");
  return rules;
}

Architecture describe_gemma4_like(Fields& config, const Gemma4Defaults& defaults) {
  // It is then only the tokens of images that see each other.
  refuse_unless(config, "use_bidirectional_attention", "vision");
  Architecture model = describe_gemma_like(config, {262144, 30, defaults.context, false});
  Stack& decoder = model.decoder();
  const std::int64_t blocks = std::ssize(decoder.blocks);
  std::vector<bool> slides =
      apply_windows(config, decoder, read_window(config, defaults.window), all_but_every(6));
  slides.back() = false;
  decoder.blocks.back().op<Attention>().window = 0;
  describe_attention(config, model, slides);

  const auto sharing = config.get<std::int64_t>("num_kv_shared_layers", 0);
  if (sharing < 0 || sharing >= blocks)
    refuse("config.json: num_kv_shared_layers cannot be {}", sharing);
  share_keys(model, slides, blocks - sharing);
  for (Block& block : decoder.blocks) {
    Mlp& mlp = block.op<Mlp>();
    if (block.op<Attention>().borrows_keys && config.get("use_double_wide_mlp", false))
      mlp = gated_mlp("mlp", decoder.width(), 2 * mlp.down.inputs, mlp.activation);
    block.output_scale = {"layer_scalar", {1}};
  }

  const char* key = "hidden_size_per_layer_input";
  if (config.get(key, config.mentions(key) ? 0 : defaults.layer_input_width) != 0)
    add_layer_inputs(config, decoder, read_size(config, key, defaults.layer_input_width, 4096));
  model.gguf = gemma4_gguf(decoder, slides, blocks - sharing);
  model.gguf->require(!config.get("attention_bias", false), "without attention_bias");
  if (!config.get("enable_moe_block", false)) return model;
  for (Block& block : decoder.blocks) add_experts(config, decoder, block.sublayer<Mlp>());
  return model;
}

Architecture describe_with_gemma4_towers(Fields& config, const char* text_type) {
  return describe_text_of(
      config, {.text_type = text_type,
               .ties_embeddings = true,
               .towers = {"model.vision_tower", "model.audio_tower", "model.embed_vision",
                          "model.embed_audio", "model.vision_embedder"}});
}

}  // namespace

Architecture describe_gemma4_text(Fields& config) {
  return describe_gemma4_like(config, {.context = 131072, .window = 512, .layer_input_width = 256});
}

Architecture describe_gemma4_unified_text(Fields& config) {
  refuse_unless(config, "hidden_size_per_layer_input", 0);
  refuse_unless(config, "enable_moe_block", false);
  return describe_gemma4_like(config, {.context = 262144, .window = 1024, .layer_input_width = 0});
}

Architecture describe_gemma4(Fields& config) {
  Architecture model = describe_with_gemma4_towers(config, "gemma4_text");
  add_gemma4_tower(config, model);
  return model;
}

Architecture describe_gemma4_unified(Fields& config) {
  Architecture model = describe_with_gemma4_towers(config, "gemma4_unified_text");
  model.files.renames = {{"model.vision_embedder.patch_", "model.embed_vision.patch_"},
                         {"model.vision_embedder.pos_", "model.embed_vision.pos_"},
                         {"model.embed_vision.embedding_projection",
                          "model.embed_vision.multimodal_embedder.embedding_projection"}};
  add_gemma4_unified_tower(config, model);
  return model;
}

}  // namespace hone::arch
