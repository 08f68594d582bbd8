// Cambrian-1: several towers read an image, and the Spatial Vision Aggregator makes a token of each
// cell of their maps. Further layers of it may update those tokens within the language model.
#include "arch/families/cambrian.h"

#include <absl/strings/numbers.h>

#include <cmath>

#include "arch/families/config_fields.h"
#include "arch/families/families.h"
#include "arch/families/towers.h"
#include "common/formats/model_folder.h"

namespace hone::arch {
namespace {

constexpr std::int64_t kAggregatorHeads = 16;
constexpr double kAggregatorEpsilon = 1e-5;

// The original takes these from open_clip. timm publishes the same weights without the text
// encoders.
constexpr std::array<std::pair<const char*, const char*>, 6> kOwnNames = {{
    {"siglip/CLIP-ViT-SO400M-14-384", "timm/vit_so400m_patch14_siglip_384.webli"},
    {"timm/ViT-SO400M-14-SigLIP-384", "timm/vit_so400m_patch14_siglip_384.webli"},
    {"siglip/CLIP-ViT-SO400M-14", "timm/vit_so400m_patch14_siglip_224.webli"},
    {"timm/ViT-SO400M-14-SigLIP", "timm/vit_so400m_patch14_siglip_224.webli"},
    {"clip-convnext-L", "timm/convnext_large_mlp.clip_laion2b_ft_soup_320"},
    {"clip-convnext-XXL", "timm/convnext_xxlarge.clip_laion2b_soup"},
}};

std::int64_t square_side(std::int64_t area, const char* key) {
  const std::optional<std::int64_t> side = side_of(area);
  if (!side || *side > kLargestTile) refuse("{}: {} is not the square of a side", key, area);
  return *side;
}

Stack describe_aux_tower(Fields& config, const TowerName& name, Fields& entry, std::size_t number) {
  Fields own(entry.require<Json>("config"), name.source + ": config.json");
  const auto type = own.get<std::string>("model_type", "");
  Stack tower = type.empty()       ? describe_timm_tower(own, name.resolution)
                : type == "dinov2" ? describe_dinov2(own, name.resolution)
                                   : describe_clip_like(own);
  tower.path = fmt::format("model.vision_tower_aux_list.{}.vision_tower", number);
  PatchInput& input = tower.patch_input();
  if (name.resolution > 0 && name.resolution != input.tile_size)
    refuse("the tower {} reads only {} pixels a side", name.source, input.tile_size);
  if (name.takes_last_stage) input.output.layers = {input.output.layers.back()};
  if (type == "siglip_vision_model") use_final_norm(tower);
  if (type == "clip_vision_model") {
    const char* key = "mm_vision_select_layer";
    take_layers(tower, {config.get<std::int64_t>(key, -2)}, key);
    tower.path += ".vision_model";
  }
  return tower;
}

Stack aux_projector(const Stack& tower, std::size_t number, std::int64_t width) {
  const std::int64_t side = tower.patch_input().output.side;
  return {.role = Role::kProjector,
          .path = fmt::format("model.mm_projector_aux_{}", number),
          .input = FeatureInput{.source = number,
                                .first = biased("0", tower.feature_width(), width),
                                .second = biased("2", width, width),
                                .after = Norm{"3", width, kAggregatorEpsilon, /*has_bias=*/true},
                                .rows_a_tile = side * side}};
}

// For states that are `outer` wide. Its modules' paths begin with `start`.
Block aggregator_block(std::span<const Stack> towers, const std::string& start, std::int64_t outer,
                       std::int64_t width) {
  const auto linear = [&](const std::string& path, std::int64_t inputs, std::int64_t outputs) {
    return Linear{{{start + path, outputs}}, inputs};
  };
  const auto norm = [&](const std::string& path) {
    return Norm{start + path, width, kAggregatorEpsilon, /*has_bias=*/true};
  };
  const auto projection = [&](const std::string& name) {
    const std::string path = "cross_attn." + name;
    return CellAttention::Projection{norm(path + ".0"), linear(path + ".1", width, width)};
  };
  CellAttention layer{.context = linear("proj_context", width, width),
                      .input = linear("proj_in", outer + width, width),
                      .query = projection("q_proj"),
                      .output = linear("cross_attn.o_proj", width, width),
                      .heads = kAggregatorHeads,
                      .norm = norm("norm"),
                      .mlp = Mlp{linear("proj_out.linear_1", width, width),
                                 linear("proj_out.linear_2", width, outer), Activation::kGelu}};
  for (std::size_t number = 0; const Stack& tower : towers) {
    const std::int64_t cell = tower.patch_input().output.cell;
    CellAttention::Map& map = layer.maps.emplace_back(cell * cell);
    if (cell > 1)
      map.positions = {fmt::format("{}pos_embed_{}", start, number), {cell * cell, width}, 1};
    map.key = projection(fmt::format("k_proj_{}", number));
    map.value = projection(fmt::format("v_proj_{}", number++));
  }
  return {{{.op = layer}}};
}

DecoderInput read_places_in_decoder(Fields& config, std::int64_t blocks) {
  const std::int64_t count = read_size(config, "num_of_vision_sampler_layers", 10, kMostBlocks);
  const std::int64_t stride = read_size(config, "stride_of_vision_sampler_layers", 1, kMostBlocks);
  const auto first = config.get<std::int64_t>("start_of_vision_sampler_layers", 16);
  if (first < 0 || first >= blocks - (count - 1) * stride)
    refuse(
        "{} vision sampler layers from block {} at a stride of {} do not fit in the language "
        "model's {} blocks",
        count, first, stride, blocks);
  DecoderInput input;
  for (std::int64_t index = 0; index < count; ++index)
    input.after.push_back(first + index * stride);
  return input;
}

// Returns their stacks, and tells the model of their pixels and their files.
std::vector<Stack> describe_aux_towers(Fields& config, Architecture& model, std::int64_t cells) {
  const auto names = config.require<std::vector<std::string>>(kTowerNamesKey);
  const char* key = "mm_vision_tower_aux_token_len_list";
  const auto areas = config.require<std::vector<std::int64_t>>(key);
  const auto entries = config.find<std::vector<Json>>(kTowerConfigsKey);
  if (!entries)
    refuse("a Cambrian whose config only names its towers can only be a job's own model");
  if (names.empty() || areas.size() != names.size() || entries->size() != names.size())
    refuse("there are {} towers, and {} sizes in vision_tower_aux_token_len_list", names.size(),
           areas.size());
  std::vector<Stack> towers;
  for (std::size_t number = 0; number < names.size(); ++number) {
    Fields entry((*entries)[number], fmt::format("config.json: {}", kTowerConfigsKey));
    Stack& tower =
        towers.emplace_back(describe_aux_tower(config, TowerName(names[number]), entry, number));
    TowerOutput& output = tower.patch_input().output;
    output.side = square_side(areas[number], "vision_tower_aux_token_len_list");
    if (output.side % cells != 0)
      refuse(
          "vision_tower_aux_token_len_list: a side of {} is not whole cells, of which there are {}",
          output.side, cells);
    output.cell = output.side / cells;
    model.vision->squares.push_back({tower.patch_input().tile_size,
                                     entry.require<Colour>("padding"),
                                     entry.require<Colour>("mean"), entry.require<Colour>("std")});
    if (!entry.get("is_stored", false)) model.files.elsewhere.push_back(tower.path + ".");
    for (const char* head : {".head.", ".attn_pool."})
      model.files.other_heads.push_back(tower.path + head);
  }
  return towers;
}

Architecture with_aggregator(Architecture model, Fields& config) {
  const std::int64_t queries = read_size(config, "image_token_len", 576);
  refuse_unless(config, "mm_projector_type", "sva");
  refuse_unless(config, "num_query_group", 1);
  refuse_unless(config, "query_num_list", Json::array({queries}));
  refuse_unless(config, "mm_vision_select_feature", "patch");
  refuse_unless(config, "mm_use_im_start_end", false);
  refuse_unless(config, "image_aspect_ratio", "pad");
  const std::int64_t width = read_size(config, "vision_hidden_size", 1024);
  if (width % kAggregatorHeads != 0)
    refuse("vision_hidden_size must be a multiple of 16, got {}", width);
  const std::int64_t text_width = model.decoder().width();

  model.vision = {.tiling = Vision::Tiling::kSquares, .tokens_a_tile = queries};
  const std::vector<Stack> towers =
      describe_aux_towers(config, model, square_side(queries, "image_token_len"));
  model.vision->tile_size = model.vision->squares.front().side;
  std::vector<Stack> stacks = towers;
  QueryInput query{BareTensor{"model.vision_query", {1, width}, 1 / std::sqrt(width)}};
  for (std::size_t number = 0; number < towers.size(); ++number) {
    query.sources.push_back(stacks.size());
    stacks.push_back(aux_projector(towers[number], number, width));
  }
  stacks.push_back({.role = Role::kAggregator,
                    .path = "model.vision_sampler_0",
                    .blocks_path = "layers",
                    .input = query,
                    .blocks = std::vector(read_size(config, "connector_depth", 1, kMostBlocks),
                                          aggregator_block(towers, "", width, width))});
  const FeatureInput to_tokens{
      .source = stacks.size() - 1,
      .first = biased("0", width, text_width),
      .second = biased("2", text_width, text_width),
      .rows_a_tile = queries,
      .newline = BareTensor{"model.image_newline", {text_width}, 1 / std::sqrt(text_width)}};
  stacks.push_back({.role = Role::kProjector, .path = "model.mm_projector", .input = to_tokens});
  if (!config.get("connector_only", true)) {
    const DecoderInput places = read_places_in_decoder(config, std::ssize(model.decoder().blocks));
    stacks.push_back(
        {.role = Role::kAggregator,
         .path = "model.vision_sampler_layers",
         .input = places,
         .blocks = std::vector(places.after.size(),
                               aggregator_block(towers, "layers.0.", text_width, width))});
  }
  model.stacks.insert(model.stacks.begin(), stacks.begin(), stacks.end());
  model.files.leftovers.emplace_back("embeddings.position_ids");
  model.gguf.reset();
  return model;
}

}  // namespace

TowerName::TowerName(const std::string& name) : source(name) {
  if (name.starts_with('/')) return;
  bool takes_all_stages = false;
  for (std::size_t dash = 0; (dash = source.rfind('-')) != std::string::npos; source.resize(dash)) {
    const std::string end = source.substr(dash + 1);
    if (source.ends_with("-multi-stage")) {
      takes_all_stages = true;
      dash = source.rfind("-multi");
    } else if (!end.starts_with("res") || !absl::SimpleAtoi(end.substr(3), &resolution)) {
      break;
    }
  }
  if (resolution < 0 || resolution > kLargestTile)
    refuse("the tower {} asks for more than {} pixels a side", name, kLargestTile);
  if (source.starts_with("clip-convnext")) {
    takes_last_stage = !takes_all_stages;
    if (resolution == 0) resolution = 1024;
  }
  for (const auto& [own, repository] : kOwnNames) {
    if (source == own) source = repository;
  }
}

Json describe_cambrian_tower(const Json& config, const Json& image_settings) {
  Fields fields(config, "a tower's config.json");
  const std::optional<Json> clip_like = clip_like_config(config);
  const auto type = fields.get<std::string>("model_type", "");
  const bool is_timm = type.empty() && config.contains("architecture");
  if (!clip_like && !is_timm && type != "dinov2")
    refuse(
        "a Cambrian's towers may be CLIP, SigLIP, DINOv2 and timm's ConvNeXt, and this one is {}",
        type.empty() ? "none" : type);
  if (!is_timm && image_settings.empty()) refuse("a tower has no preprocessor_config.json");
  Fields pixels(is_timm ? fields.require<Json>("pretrained_cfg") : image_settings,
                "a tower's processor");
  const bool is_siglip = type.starts_with("siglip");
  const Colour mean = pixels.get(is_timm ? "mean" : "image_mean", is_siglip ? kHalves : kClipMean);
  return {{"config", clip_like.value_or(config)},
          {"mean", mean},
          {"std", pixels.get(is_timm ? "std" : "image_std", is_siglip ? kHalves : kClipDeviation)},
          // The original pads with CLIP's mean for all that it takes from open_clip.
          {"padding", is_timm || is_siglip ? kClipMean : mean}};
}

Architecture describe_cambrian_llama(Fields& config) {
  return with_aggregator(describe_llama(config), config);
}

Architecture describe_cambrian_phi3(Fields& config) {
  return with_aggregator(describe_phi3(config), config);
}

}  // namespace hone::arch
