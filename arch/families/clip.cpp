#include "arch/families/clip.h"

#include <cmath>

namespace hone::arch {
namespace {

constexpr std::int64_t kLargestTile = 4096;

Linear biased(const std::string& path, std::int64_t inputs, std::int64_t outputs) {
  return {{{path, outputs}}, inputs, /*has_bias=*/true};
}

// SigLIP's.
void add_pooling_head(Stack& stack, const Norm& norm, std::int64_t wide) {
  const std::int64_t width = norm.width;
  stack.unused_parts.insert(
      stack.unused_parts.end(),
      {BareTensor{"head.probe", {1, 1, width}},
       BareTensor{"head.attention.in_proj_weight", {3 * width, width}},
       BareTensor{"head.attention.in_proj_bias", {3 * width}},
       biased("head.attention.out_proj", width, width), norm, biased("head.mlp.fc1", width, wide),
       biased("head.mlp.fc2", wide, width)});
}

}  // namespace

VisionTower describe_clip_like(Fields& config) {
  const auto type = config.get<std::string>("model_type", "clip_vision_model");
  const bool is_clip = type == "clip_vision_model";
  if (!is_clip && type != "siglip_vision_model")
    refuse("the vision tower may be CLIP's or SigLIP's, and this one is {}", type);
  const std::int64_t width = read_size(config, "hidden_size", 768);
  const std::int64_t wide = read_size(config, "intermediate_size", 3072);
  const std::int64_t heads = read_size(config, "num_attention_heads", 12);
  const Vision vision{.tile_size = read_size(config, "image_size", 224, kLargestTile),
                      .patch_size = read_size(config, "patch_size", is_clip ? 32 : 16),
                      .has_class_token = is_clip};
  if (width % heads != 0 || vision.patch_size > vision.tile_size)
    refuse(
        "config.json: the tower's num_attention_heads must divide its hidden_size, and a patch fit "
        "in its image_size");
  if (config.get("num_channels", 3) != 3 || read_dropout(config, "attention_dropout", 0) > 0)
    refuse("config.json: a vision tower needs num_channels 3 and attention_dropout 0");

  const auto norm = [&](const char* path) {
    return Norm{path, width, config.get("layer_norm_eps", is_clip ? 1e-5 : 1e-6),
                /*has_bias=*/true};
  };
  const Attention attention{.qkv = Linear{{{"self_attn.q_proj", width},
                                           {"self_attn.k_proj", width},
                                           {"self_attn.v_proj", width}},
                                          width,
                                          /*has_bias=*/true},
                            .output = biased("self_attn.out_proj", width, width),
                            .heads = heads,
                            .kv_heads = heads,
                            .head_dim = width / heads,
                            .scale = 1 / std::sqrt(width / heads),
                            .causal = false};
  const Mlp mlp{.up = biased("mlp.fc1", width, wide),
                .down = biased("mlp.fc2", wide, width),
                .activation = read_activation(config, "hidden_act",
                                              is_clip ? "quick_gelu" : "gelu_pytorch_tanh")};
  const Block block{{{.op = attention, .before = norm("layer_norm1")},
                     {.op = mlp, .before = norm("layer_norm2")}}};

  PatchInput input{
      .patches = Linear{{{"embeddings.patch_embedding", width}}, vision.patch_values(), !is_clip},
      .positions = Embedding{"embeddings.position_embedding", vision.tokens_a_tile(), width}};
  if (is_clip) {
    input.class_token = {"embeddings.class_embedding", {width}};
    input.norm = norm("pre_layrnorm");
  }
  Stack stack{.role = Role::kTower,
              .blocks_path = "encoder.layers",
              .path_alone = "vision_model",
              .input = input,
              .blocks = std::vector(read_size(config, "num_hidden_layers", 12, kMostBlocks), block),
              .unused_parts = {norm("post_layernorm")}};
  if (!is_clip && config.get("vision_use_head", true))
    add_pooling_head(stack, norm("head.layernorm"), wide);
  return {stack, vision};
}

PublishedTower read_published_tower(const Json& config) {
  const auto type = Fields(config, "vision_tower: config.json").require<std::string>("model_type");
  const std::string family = type.substr(0, type.find("_vision_model"));
  if (family != "clip" && family != "siglip")
    refuse("vision_tower must be a CLIP or SigLIP model, and this one is {}", type);
  Json vision = type == family ? config.value("vision_config", Json::object()) : config;
  vision["model_type"] = family + "_vision_model";
  if (family == "clip") return {vision, "CLIPImageProcessor", /*has_class_token=*/true};
  vision["vision_use_head"] = false;
  return {vision, "SiglipImageProcessor", /*has_class_token=*/false};
}

}  // namespace hone::arch
