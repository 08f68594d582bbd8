// LLaVA and LLaVA-NeXT: a tower's features go through a projector, and stand for an image's tokens
// in a language model. Their configs nest those of both, and often leave out all that has its
// default.
#include "arch/families/multimodal.h"
#include "arch/families/towers.h"

namespace hone::arch {
namespace {

constexpr std::int64_t kMostTilesASide = 16;

Architecture describe_language_model(Fields& config) {
  Json text = config.get("text_config", Json::object());
  if (!text.is_object()) refuse("config.json: text_config must be an object");
  text.emplace("model_type", "llama");
  Architecture model = parse_architecture(text);
  // transformers' LLaVA has a plain head of its own, and no balancing loss.
  const bool is_plain = model.head.soft_cap == 0 && model.head.input_scale == 1 &&
                        model.decoder().text_input().scale == 1 && model.count_of<Experts>() == 0;
  if (model.stacks.size() > 1 || model.decoder().path_alone.empty() || !is_plain ||
      model.gives_scores)
    refuse("LLaVA's language model must be built as Llama is, and this one is {}",
           model.model_type);
  model.decoder().path = "model.language_model";
  return model;
}

Stack describe_llava_tower(Fields& config) {
  const Json clip_large = {{"hidden_size", 1024},       {"intermediate_size", 4096},
                           {"num_attention_heads", 16}, {"num_hidden_layers", 24},
                           {"image_size", 336},         {"patch_size", 14}};
  const Json given = config.get("vision_config", clip_large);
  if (!given.is_object()) refuse("config.json: vision_config must be an object");
  Fields vision_config(given, "config.json: vision_config");
  Stack tower = describe_clip_like(vision_config);
  tower.path = "model.vision_tower";
  const char* key = "vision_feature_layer";
  take_layers(tower,
              config.get(key, Json()).is_array() ? config.require<std::vector<std::int64_t>>(key)
                                                 : std::vector{config.get<std::int64_t>(key, -2)},
              key);
  const auto strategy = config.get<std::string>("vision_feature_select_strategy", "default");
  if (strategy != "default" && strategy != "full")
    refuse("config.json: vision_feature_select_strategy must be default or full, got '{}'",
           strategy);
  tower.patch_input().output.drops_first_token = strategy == "default";
  return tower;
}

Vision read_llava_vision(Fields& config, const PatchInput& tower, std::int64_t vocab_size) {
  const std::int32_t token = read_image_token(config, "image_token_id", 32000);
  if (token >= vocab_size)
    refuse("config.json: image_token_index is {}, but the embeddings have {} rows", token,
           vocab_size);
  const std::int64_t tokens = tower.tokens_of({tower.tile_size, tower.tile_size}) -
                              (tower.output.drops_first_token ? 1 : 0);
  if (tokens == 0) refuse("config.json: the tower leaves no feature of an image");
  return {.processors = {"CLIP", "Siglip", "Llava"},
          .tile_size = tower.tile_size,
          .tokens_a_tile = tokens,
          .image_token = token};
}

std::vector<ImageSize> read_canvases(Fields& config, const PatchInput& tower) {
  if (tower.output.drops_first_token != tower.class_token.has_value())
    refuse(
        "config.json: LLaVA-NeXT needs vision_feature_select_strategy default for CLIP, and full "
        "for SigLIP");
  const auto is_in_tiles = [&](std::int64_t side) {
    return side > 0 && side % tower.tile_size == 0 && side <= kMostTilesASide * tower.tile_size;
  };
  std::vector<ImageSize> canvases;
  for (const auto& [height, width] : config.get<std::vector<std::pair<std::int64_t, std::int64_t>>>(
           "image_grid_pinpoints",
           {{336, 672}, {672, 336}, {672, 672}, {1008, 336}, {336, 1008}})) {
    if (!is_in_tiles(height) || !is_in_tiles(width))
      refuse("config.json: each side in image_grid_pinpoints must be 1 to {} tiles of {}",
             kMostTilesASide, tower.tile_size);
    canvases.push_back({height, width});
  }
  if (canvases.empty()) refuse("config.json: image_grid_pinpoints is empty");
  return canvases;
}

void add_llava_files(FileRules& files) {
  files.renames = llava_renames();
  files.leftovers.emplace_back("embeddings.position_ids");
  files.nested_configs = {"text_config", "vision_config"};
}

}  // namespace

Architecture describe_llava(Fields& config) {
  Architecture model = describe_language_model(config);
  const Stack tower = describe_llava_tower(config);
  model.vision = read_llava_vision(config, tower.patch_input(), model.vocab_size());
  const std::int64_t width = model.decoder().width();
  const bool has_bias = config.get("multimodal_projector_bias", true);
  const FeatureInput mlp{.first = Linear{{{"linear_1", width}}, tower.feature_width(), has_bias},
                         .activation = read_activation(config, "projector_hidden_act", "gelu"),
                         .second = Linear{{{"linear_2", width}}, width, has_bias},
                         .rows_a_tile = model.vision->tokens_a_tile};
  const Stack projector{
      .role = Role::kProjector, .path = "model.multi_modal_projector", .input = mlp};
  model.stacks.insert(model.stacks.begin(), {tower, projector});
  model.head.is_tied |= config.get("tie_word_embeddings", false);
  model.tokenizer = {.ignores_named_class = true, .has_processor = true};
  model.gguf.reset();
  add_llava_files(model.files);
  return model;
}

Architecture describe_llava_next(Fields& config) {
  Architecture model = describe_llava(config);
  model.head.is_tied = config.get("tie_word_embeddings", false);
  model.vision->tiling = Vision::Tiling::kCanvas;
  model.vision->processors = {"LlavaNext"};
  model.vision->canvases = read_canvases(config, model.stacks.front().patch_input());
  std::get<FeatureInput>(model.stacks[1].input).newline = {"model.image_newline",
                                                           {model.decoder().width()}};
  return model;
}

void refuse_original_llava(Fields& config) {
  if (!config.mentions("mm_vision_tower") || config.mentions("text_config") ||
      config.mentions("mm_vision_tower_aux_list"))
    return;
  const auto hidden_size = config.get<std::int64_t>("hidden_size", 4096);
  const std::string family = config.get("architectures", Json()).dump();
  const auto is = [&](const char* name) { return family.find(name) != std::string::npos; };
  const bool has_tiles = config.get<std::string>("image_aspect_ratio", "").starts_with("anyres");
  const char* size = hidden_size == 5120 ? "13b" : "7b";
  std::string twin = fmt::format("llava-{}-{}-hf", has_tiles ? "v1.6-vicuna" : "1.5", size);
  if (hidden_size == 7168) twin = "llava-v1.6-34b-hf";
  if (is("Mistral")) twin = has_tiles ? "llava-v1.6-mistral-7b-hf" : "bakLlava-v1-hf";
  if (is("Qwen"))
    twin = fmt::format("llava-interleave-qwen-{}-hf", hidden_size < 2048 ? "0.5b" : "7b");
  refuse(
      "the model is in the format of the original LLaVA repository; use its twin, llava-hf/{}, "
      "or convert it with transformers' script",
      twin);
}

}  // namespace hone::arch
