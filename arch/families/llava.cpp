// The configs of LLaVA and LLaVA-NeXT. They nest a language model's and a tower's, and often leave
// out all that has its default.
#include <map>

#include "arch/families/config_fields.h"

namespace hone::arch {
namespace {

constexpr std::int64_t kLargestTile = 4096;
constexpr std::int64_t kMostTilesASide = 16;

ModelConfig read_language_model(const Json& given) {
  Json config = {{"model_type", "llama"},   {"vocab_size", 32000},
                 {"hidden_size", 4096},     {"intermediate_size", 11008},
                 {"num_hidden_layers", 32}, {"num_attention_heads", 32}};
  const auto type =
      Fields(given, "config.json: text_config").get<std::string>("model_type", "llama");
  if (type == "mistral") {
    config["intermediate_size"] = 14336;
  } else if (type == "qwen2" || type == "qwen3") {
    config.update({{"vocab_size", 151936}, {"intermediate_size", 22016}});
  } else if (type != "llama") {
    refuse("LLaVA's language model may be llama, mistral, qwen2 or qwen3, and this one is {}",
           type);
  }
  if (!given.is_object()) refuse("config.json: text_config must be an object");
  config.update(given);
  return parse_model_config(config);
}

Tower read_tower(Fields fields) {
  const auto type = fields.get<std::string>("model_type", "clip_vision_model");
  const bool is_clip = type == "clip_vision_model";
  if (!is_clip && type != "siglip_vision_model")
    refuse("the vision tower may be CLIP's or SigLIP's, and this one is {}", type);
  const Tower tower{.is_clip = is_clip,
                    .hidden_size = read_size(fields, "hidden_size", 768),
                    .intermediate_size = read_size(fields, "intermediate_size", 3072),
                    .heads = read_size(fields, "num_attention_heads", 12),
                    .blocks = read_size(fields, "num_hidden_layers", 12, kMostBlocks),
                    .tile_size = read_size(fields, "image_size", 224, kLargestTile),
                    .patch_size = read_size(fields, "patch_size", is_clip ? 32 : 16),
                    .activation = read_activation(fields, "hidden_act",
                                                  is_clip ? "quick_gelu" : "gelu_pytorch_tanh"),
                    .norm_epsilon = fields.get("layer_norm_eps", is_clip ? 1e-5 : 1e-6),
                    .has_pooling_head = !is_clip && fields.get("vision_use_head", true)};
  if (tower.hidden_size % tower.heads != 0 || tower.patch_size > tower.tile_size)
    refuse(
        "config.json: the tower's num_attention_heads must divide its hidden_size, and a patch fit "
        "in its image_size");
  if (fields.get("num_channels", 3) != 3 || read_dropout(fields, "attention_dropout", 0) > 0)
    refuse("config.json: a vision tower needs num_channels 3 and attention_dropout 0");
  return tower;
}

std::vector<std::int64_t> read_feature_layers(Fields& fields, const Tower& tower) {
  const char* key = "vision_feature_layer";
  std::vector<std::int64_t> layers = fields.get(key, Json()).is_array()
                                         ? fields.require<std::vector<std::int64_t>>(key)
                                         : std::vector{fields.get<std::int64_t>(key, -2)};
  if (layers.empty()) refuse("config.json: {} is empty", key);
  for (std::int64_t& layer : layers) {
    if (layer < -tower.blocks - 1 || layer > tower.blocks)
      refuse("config.json: {} is {}, and the tower has {} layers", key, layer, tower.blocks);
    if (layer < 0) layer += tower.blocks + 1;
  }
  return layers;
}

std::vector<ImageSize> read_canvases(Fields& fields, const Vision& vision) {
  const Tower& tower = vision.tower;
  if (vision.drops_first_token != tower.is_clip)
    refuse(
        "config.json: LLaVA-NeXT needs vision_feature_select_strategy default for CLIP, and full "
        "for SigLIP");
  const auto is_in_tiles = [&](std::int64_t side) {
    return side > 0 && side % tower.tile_size == 0 && side <= kMostTilesASide * tower.tile_size;
  };
  std::vector<ImageSize> canvases;
  for (const auto& [height, width] : fields.get<std::vector<std::pair<std::int64_t, std::int64_t>>>(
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

}  // namespace

ModelConfig read_llava(Fields& fields) {
  const bool is_next = fields.require<std::string>("model_type") == "llava_next";
  ModelConfig config = read_language_model(fields.get("text_config", Json::object()));
  config.assembly = Assembly::kLlava;
  config.tied_embeddings =
      fields.get("tie_word_embeddings", false) || (!is_next && config.tied_embeddings);

  const Json clip_large = {{"hidden_size", 1024},       {"intermediate_size", 4096},
                           {"num_attention_heads", 16}, {"num_hidden_layers", 24},
                           {"image_size", 336},         {"patch_size", 14}};
  const Tower tower =
      read_tower({fields.get("vision_config", clip_large), "config.json: vision_config"});
  const auto strategy = fields.get<std::string>("vision_feature_select_strategy", "default");
  if (strategy != "default" && strategy != "full")
    refuse("config.json: vision_feature_select_strategy must be default or full, got '{}'",
           strategy);
  const auto token =
      fields.get("image_token_id", fields.get<std::int64_t>("image_token_index", 32000));
  if (token < 0 || token >= config.vocab_size)
    refuse("config.json: image_token_index is {}, but the embeddings have {} rows", token,
           config.vocab_size);
  Vision& vision = config.vision.emplace(
      Vision{.tower = tower,
             .feature_layers = read_feature_layers(fields, tower),
             .drops_first_token = strategy == "default",
             .projector_activation = read_activation(fields, "projector_hidden_act", "gelu"),
             .projector_bias = fields.get("multimodal_projector_bias", true),
             .image_token = static_cast<std::int32_t>(token)});
  if (vision.features_a_tile() == 0) refuse("config.json: the tower leaves no feature of an image");
  if (is_next) vision.canvases = read_canvases(fields, vision);
  return config;
}

void refuse_original_llava(Fields& fields) {
  if (!fields.mentions("mm_vision_tower") || fields.mentions("text_config")) return;
  const auto hidden_size = fields.get<std::int64_t>("hidden_size", 4096);
  const std::string family = fields.get("architectures", Json()).dump();
  const auto is = [&](const char* name) { return family.find(name) != std::string::npos; };
  const bool has_tiles = fields.get<std::string>("image_aspect_ratio", "").starts_with("anyres");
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
