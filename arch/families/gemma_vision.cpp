#include "arch/families/gemma_vision.h"

#include <cmath>

#include "arch/families/config_fields.h"
#include "arch/families/multimodal.h"
#include "arch/families/towers.h"

namespace hone::arch {
namespace {

void let_images_be_seen(Architecture& model, ImageSight sight, bool only_in_windows) {
  for (Block& block : model.decoder().blocks) {
    auto& attention = block.op<Attention>();
    if (!only_in_windows || attention.window > 0) attention.image_sight = sight;
  }
}

bool images_see_each_other(Fields& config, const Json& usual) {
  Fields text = nested_config(config, "text_config");
  const char* key = "use_bidirectional_attention";
  return text.get(key, text.mentions(key) ? Json() : usual) == "vision";
}

Block gemma4_tower_block(Fields& config, std::int64_t width) {
  const std::int64_t heads = read_size(config, "num_attention_heads", 12);
  const std::int64_t kv_heads = read_size(config, "num_key_value_heads", 12);
  const std::int64_t head_dim = read_size(config, "head_dim", 64);
  const std::int64_t wide = read_size(config, "intermediate_size", 3072);
  if (heads % kv_heads != 0)
    refuse("config.json: the tower's num_key_value_heads must divide its num_attention_heads");
  const auto norm = [&](const char* path, std::int64_t size) {
    return Norm{path, size, config.get("rms_norm_eps", 1e-6)};
  };
  const auto linear = [&](std::vector<Linear::Part> parts, std::int64_t inputs) {
    for (Linear::Part& part : parts) part.path += ".linear";
    return Linear{
        .parts = parts, .inputs = inputs, .is_clipped = config.get("use_clipped_linears", false)};
  };
  Rope rope = read_axial_rope(config, head_dim, 100);
  // Columns come first.
  std::ranges::reverse(rope.axes);
  rope.turns_halves_apart = true;
  const Attention attention{.qkv = linear({{"self_attn.q_proj", heads * head_dim},
                                           {"self_attn.k_proj", kv_heads * head_dim},
                                           {"self_attn.v_proj", kv_heads * head_dim}},
                                          width),
                            .output = linear({{"self_attn.o_proj", width}}, heads * head_dim),
                            .heads = heads,
                            .kv_heads = kv_heads,
                            .head_dim = head_dim,
                            .causal = false,
                            .rope = std::make_shared<Rope>(rope),
                            .qk_norms = Attention::QkNorms{norm("self_attn.q_norm", head_dim),
                                                           norm("self_attn.k_norm", head_dim)},
                            .norms_values = true};
  const Mlp mlp{linear({{"mlp.gate_proj", wide}, {"mlp.up_proj", wide}}, width),
                linear({{"mlp.down_proj", width}}, wide),
                read_activation(config, "hidden_activation", "gelu_pytorch_tanh")};
  return {
      {{attention, norm("input_layernorm", width), norm("post_attention_layernorm", width)},
       {mlp, norm("pre_feedforward_layernorm", width), norm("post_feedforward_layernorm", width)}}};
}

// `tower` gives a feature for each square of `side` pixels.
void add_with_gemma4_projector(Fields& config, Architecture& model, const Stack& tower,
                               const std::string& path, std::int64_t side) {
  const Linear product{{{"embedding_projection", model.decoder().width()}}, tower.feature_width()};
  add_optional_tower(
      model,
      {tower, {.role = Role::kProjector, .path = path, .input = FeatureInput{.first = product}}},
      {.tiling = Vision::Tiling::kBudget,
       .processors = {"Gemma4", "Gemma4Unified"},
       .tile_size = side,
       .image_token = read_image_token(config, "image_token_id", 258880),
       .start_token = read_image_token(config, "boi_token_id", 255999),
       .end_token = read_image_token(config, "eoi_token_id", 258882),
       .expansion = "{start}{image}{end}"});
}

}  // namespace

void add_gemma3_tower(Fields& config, Architecture& model) {
  nested_config(config, "vision_config");
  Json sizes = config.get("vision_config", Json::object());
  sizes["model_type"] = "siglip_vision_model";
  Fields vision_config(sizes, "config.json: vision_config");
  Stack tower = describe_clip_like(vision_config);
  tower.path = "model.vision_tower";
  use_final_norm(tower);
  PatchInput& input = tower.patch_input();
  const std::int64_t patches = input.tile_size / input.patch_size;
  const std::int64_t tokens = read_size(config, "mm_tokens_per_image", 256);
  const std::optional<std::int64_t> side = side_of(tokens);
  // The model cannot then be given images in transformers either.
  if (!side || patches % *side != 0) return;
  input.output.cell = patches / *side;
  input.output.pools = true;

  const FeatureInput projection{
      .before = Norm{.path = "mm_soft_emb_norm",
                     .width = input.width(),
                     .epsilon = tower.final_norm->epsilon,
                     .offset = 1},
      .first = Linear{.parts = {{"mm_input_projection_weight", model.decoder().width()}},
                      .inputs = input.width(),
                      .transposed = true,
                      .has_bare_name = true},
      .rows_a_tile = tokens};
  add_optional_tower(
      model,
      {tower,
       {.role = Role::kProjector, .path = "model.multi_modal_projector", .input = projection}},
      {.processors = {"Gemma3"},
       .tile_size = input.tile_size,
       .tokens_a_tile = tokens,
       .image_token = read_image_token(config, "image_token_id", 262144),
       .start_token = read_image_token(config, "boi_token_id", 255999),
       .end_token = read_image_token(config, "eoi_token_id", 256000),
       .mark = "{start}",
       .placeholder = "{start}",
       .expansion = "\n\n{start}{image}{end}\n\n"});
  let_images_be_seen(model, ImageSight::kLater, /*only_in_windows=*/false);
}

void add_gemma4_tower(Fields& config, Architecture& model) {
  if (!config.find<Json>("vision_config")) return;
  Fields own = nested_config(config, "vision_config");
  check_plain_tower(own);
  const std::int64_t width = read_size(own, "hidden_size", 768);
  const std::int64_t patch = read_size(own, "patch_size", 16, 256);
  const std::int64_t places = read_size(own, "position_embedding_size", 10240);
  const std::int64_t blocks = read_size(own, "num_hidden_layers", 16, kMostBlocks);
  PatchInput input{
      .patches = Linear{{{"patch_embedder.input_proj", width}}, 3 * patch * patch},
      .patch_size = patch,
      .positions =
          Embedding{
              "patch_embedder.position_embedding_table", 2 * places, width, {}, {2, places, width}},
      .fit = PatchInput::Fit::kHalves,
      .output = TowerOutput{.layers = {blocks},
                            .cell = read_size(own, "pooling_kernel_size", 3, 16),
                            .pools = true,
                            .scale = std::sqrt(width),
                            .norm_epsilon = own.get("rms_norm_eps", 1e-6)}};
  if (own.get("standardize", false))
    input.output.standardisation = {BareTensor{"std_bias", {width}},
                                    BareTensor{"std_scale", {width}}};
  const Stack tower{.role = Role::kTower,
                    .path = "model.vision_tower",
                    .blocks_path = "encoder.layers",
                    .input = input,
                    .blocks = std::vector(blocks, gemma4_tower_block(own, width))};
  add_with_gemma4_projector(config, model, tower, "model.embed_vision", patch * input.output.cell);
  model.vision->centres_pixels = true;
  model.vision->longest_side = places * patch;
  if (images_see_each_other(config, {}))
    let_images_be_seen(model, ImageSight::kLater, /*only_in_windows=*/true);
}

// Its tower has no blocks.
void add_gemma4_unified_tower(Fields& config, Architecture& model) {
  if (!config.find<Json>("vision_config")) return;
  Fields own = nested_config(config, "vision_config");
  const std::int64_t width = read_size(own, "mm_embed_dim", 3840);
  const std::int64_t side =
      read_size(own, "patch_size", 16, 256) * read_size(own, "pooling_kernel_size", 3, 16);
  const std::int64_t places = read_size(own, "mm_posemb_size", 1120);
  const auto norm = [](const char* path, std::int64_t size) {
    return Norm{path, size, 1e-5, /*has_bias=*/true};
  };
  const PatchInput input{
      .patches = biased("patch_dense", 3 * side * side, width),
      .patch_size = side,
      .pixel_norm = norm("patch_ln1", 3 * side * side),
      .patch_norm = norm("patch_ln2", width),
      .positions = Embedding{"pos_embedding", 2 * places, width, {}, {places, 2, width}},
      .fit = PatchInput::Fit::kAlternating,
      .norm = norm("pos_norm", width),
      .output = TowerOutput{.layers = {0}, .norm_epsilon = own.get("rms_norm_eps", 1e-6)}};
  add_with_gemma4_projector(config, model,
                            {.role = Role::kTower, .path = "model.embed_vision", .input = input},
                            "model.embed_vision.multimodal_embedder", side);
  model.vision->longest_side = places * side;
  if (images_see_each_other(config, "vision"))
    let_images_be_seen(model, ImageSight::kWhole, /*only_in_windows=*/false);
}

}  // namespace hone::arch
