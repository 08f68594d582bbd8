#include "arch/families/towers.h"

#include <cmath>

#include "arch/families/config_fields.h"

namespace hone::arch {
namespace {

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

PatchInput square_patches(const std::string& path, std::int64_t width, std::int64_t tile,
                          std::int64_t patch) {
  if (patch > tile) refuse("config.json: a tower's patch must fit in its image_size");
  return {.patches = convolution(path, width, {3, patch, patch}),
          .patch_size = patch,
          .tile_size = tile};
}

}  // namespace

Block VitBlock::describe(std::int64_t width, std::int64_t heads, std::int64_t wide,
                         Activation activation, double epsilon) const {
  if (width % heads != 0) refuse("config.json: a tower's heads must divide its hidden_size");
  const std::int64_t head_dim = width / heads;
  Attention attention{.qkv = Linear{.inputs = width, .has_bias = true},
                      .output = biased(output, width, width),
                      .heads = heads,
                      .kv_heads = heads,
                      .head_dim = head_dim,
                      .scale = 1 / std::sqrt(head_dim),
                      .causal = false};
  for (const std::string& path : qkv)
    attention.qkv.parts.push_back({path, 3 * width / std::ssize(qkv)});
  const Mlp mlp{biased(up, width, wide), biased(down, wide, width), activation};
  return {{{.op = attention, .before = Norm{norm1, width, epsilon, /*has_bias=*/true}},
           {.op = mlp, .before = Norm{norm2, width, epsilon, /*has_bias=*/true}}}};
}

void check_plain_tower(Fields& config) {
  for (const char* key : {"num_channels", "in_channels", "in_chans"}) refuse_unless(config, key, 3);
  for (const char* key : {"attention_dropout", "attention_probs_dropout_prob",
                          "hidden_dropout_prob", "drop_path_rate"}) {
    if (read_dropout(config, key, 0) > 0) refuse("config.json: a vision tower needs {} 0", key);
  }
}

Stack describe_clip_like(Fields& config) {
  const auto type = config.get<std::string>("model_type", "clip_vision_model");
  const bool is_clip = type == "clip_vision_model";
  if (!is_clip && type != "siglip_vision_model")
    refuse("the vision tower may be CLIP's or SigLIP's, and this one is {}", type);
  check_plain_tower(config);
  const std::int64_t width = read_size(config, "hidden_size", 768);
  const std::int64_t wide = read_size(config, "intermediate_size", 3072);
  const double epsilon = config.get("layer_norm_eps", is_clip ? 1e-5 : 1e-6);
  const auto norm = [&](const char* path) { return Norm{path, width, epsilon, /*has_bias=*/true}; };
  const Block block = VitBlock{"layer_norm1",
                               {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"},
                               "self_attn.out_proj",
                               "layer_norm2",
                               "mlp.fc1",
                               "mlp.fc2"}
                          .describe(width, read_size(config, "num_attention_heads", 12), wide,
                                    read_activation(config, "hidden_act",
                                                    is_clip ? "quick_gelu" : "gelu_pytorch_tanh"),
                                    epsilon);
  const std::int64_t blocks = read_size(config, "num_hidden_layers", 12, kMostBlocks);

  PatchInput input = square_patches("embeddings.patch_embedding", width,
                                    read_size(config, "image_size", 224, kLargestTile),
                                    read_size(config, "patch_size", is_clip ? 32 : 16));
  if (is_clip) {
    input.patches.has_bias = false;
    input.class_token = {"embeddings.class_embedding", {width}};
    input.norm = norm("pre_layrnorm");
  }
  input.positions = {"embeddings.position_embedding",
                     input.tokens_of({input.tile_size, input.tile_size}), width};
  input.output = {.layers = {blocks}, .drops_first_token = is_clip};
  Stack stack{.role = Role::kTower,
              .blocks_path = "encoder.layers",
              .path_alone = "vision_model",
              .input = input,
              .blocks = std::vector(blocks, block),
              .unused_parts = {norm("post_layernorm")}};
  if (!is_clip && config.get("vision_use_head", true))
    add_pooling_head(stack, norm("head.layernorm"), wide);
  return stack;
}

void take_layers(Stack& tower, std::vector<std::int64_t> layers, const char* key) {
  const std::int64_t blocks = std::ssize(tower.blocks);
  if (layers.empty()) refuse("config.json: {} is empty", key);
  for (std::int64_t& layer : layers) {
    if (layer < -blocks - 1 || layer > blocks)
      refuse("config.json: {} is {}, and the tower has {} layers", key, layer, blocks);
    if (layer < 0) layer += blocks + 1;
  }
  tower.unused_blocks.assign(tower.blocks.begin() + std::ranges::max(layers), tower.blocks.end());
  tower.blocks.resize(std::ranges::max(layers));
  tower.patch_input().output.layers = layers;
}

void use_final_norm(Stack& tower) {
  tower.final_norm = std::get<Norm>(tower.unused_parts.front());
  tower.unused_parts.erase(tower.unused_parts.begin());
}

std::optional<Json> clip_like_config(const Json& config) {
  const auto type = Fields(config, "a tower's config.json").get<std::string>("model_type", "");
  const std::string family = type.substr(0, type.find("_vision_model"));
  if (family != "clip" && family != "siglip") return std::nullopt;
  Json vision = type == family ? config.value("vision_config", Json::object()) : config;
  vision["model_type"] = family + "_vision_model";
  if (family == "siglip") vision["vision_use_head"] = false;
  return vision;
}

Stack describe_dinov2(Fields& config, std::int64_t resolution) {
  check_plain_tower(config);
  const std::int64_t width = read_size(config, "hidden_size", 768);
  const std::int64_t wide = width * read_size(config, "mlp_ratio", 4, 64);
  const double epsilon = config.get("layer_norm_eps", 1e-6);
  Block block = VitBlock{"norm1",
                         {"attention.attention.query", "attention.attention.key",
                          "attention.attention.value"},
                         "attention.output.dense",
                         "norm2",
                         "mlp.fc1",
                         "mlp.fc2"}
                    .describe(width, read_size(config, "num_attention_heads", 12), wide,
                              read_activation(config, "hidden_act", "gelu"), epsilon);
  block.op<Attention>().qkv.has_bias = config.get("qkv_bias", true);
  if (config.get("use_swiglu_ffn", false)) {
    const std::int64_t gated = (wide * 2 / 3 + 7) / 8 * 8;
    block.op<Mlp>() = {biased("mlp.weights_in", width, 2 * gated),
                       biased("mlp.weights_out", gated, width)};
  }
  block.sublayer<Attention>().gain = {"layer_scale1.lambda1", {width}};
  block.sublayer<Mlp>().gain = {"layer_scale2.lambda1", {width}};
  const std::int64_t blocks = read_size(config, "num_hidden_layers", 12, kMostBlocks);

  const std::int64_t own_size = read_size(config, "image_size", 224, kLargestTile);
  PatchInput input = square_patches("embeddings.patch_embeddings.projection", width,
                                    resolution > 0 ? resolution : own_size,
                                    read_size(config, "patch_size", 14, own_size));
  input.class_token = {"embeddings.cls_token", {1, 1, width}};
  const std::int64_t rows = input.tokens_of({own_size, own_size});
  input.positions = {"embeddings.position_embeddings", rows, width, {}, {1, rows, width}};
  input.output = {.layers = {blocks}, .drops_first_token = true};
  Stack stack{.role = Role::kTower,
              .blocks_path = "encoder.layer",
              .path_alone = "dinov2",
              .input = input,
              .blocks = std::vector(blocks, block),
              .final_norm = Norm{"layernorm", width, epsilon, /*has_bias=*/true}};
  if (config.get("use_mask_token", true))
    stack.unused_parts = {BareTensor{"embeddings.mask_token", {1, width}}};
  return stack;
}

}  // namespace hone::arch
