// Qwen2.5-VL and Qwen3-VL. Their towers read an image at its own resolution, and a merger makes a
// token of each square of patches. In the text, an image's tokens have positions on three axes.
#include <set>

#include "arch/families/config_fields.h"
#include "arch/families/families.h"
#include "arch/families/multimodal.h"
#include "arch/families/qwen.h"
#include "arch/families/towers.h"

namespace hone::arch {
namespace {

using Numbers = std::vector<std::int64_t>;

constexpr double kTowerEpsilon = 1e-6;

// The axes have ranges of the frequencies, or else take turns until those of space have their
// share.
void put_rope_on_axes(Architecture& model, const Numbers& usual, bool takes_turns) {
  std::shared_ptr<Rope> rope;
  for (Block& block : model.decoder().blocks) {
    auto* attention = std::get_if<Attention>(&block.sublayers.front().op);
    if (!attention) continue;
    if (!rope) rope = std::make_shared<Rope>(*attention->rope);
    attention->rope = rope;
  }
  if (!rope) return;
  const auto section = Fields(rope->scaling, "config.json: rope").get("mrope_section", usual);
  const std::int64_t pairs = std::ssize(rope->frequencies);
  if (section.size() != 3 || std::ranges::min(section) < 0 ||
      std::ranges::max(section) > kLargestSize ||
      (!takes_turns && section[0] + section[1] + section[2] != pairs))
    refuse("config.json: mrope_section must share a head's {} pairs among three axes", pairs);
  for (std::int64_t pair = 0; pair < pairs; ++pair) {
    const std::int64_t in_turn = pair < 3 * section[pair % 3] ? pair % 3 : 0;
    const std::int64_t in_range =
        (pair < section[0] ? 0 : 1) + (pair < section[0] + section[1] ? 0 : 1);
    rope->axes.push_back(takes_turns ? in_turn : in_range);
  }
}

// With `block` throughout.
Stack qwen_tower(Fields& config, Block block, std::int64_t blocks, std::int64_t usual_patch) {
  check_plain_tower(config);
  auto& attention = block.op<Attention>();
  attention.rope = std::make_shared<Rope>(read_axial_rope(config, attention.head_dim, 10'000));
  const std::int64_t patch = read_size(config, "patch_size", usual_patch, 256);
  const std::int64_t frames = read_size(config, "temporal_patch_size", 2, 16);
  const PatchInput input{
      .patches =
          convolution("patch_embed.proj", attention.query_width(), {3, frames, patch, patch}),
      .patch_size = patch,
      .frames = frames,
      .output =
          TowerOutput{.layers = {blocks}, .cell = read_size(config, "spatial_merge_size", 2, 16)}};
  return {.role = Role::kTower,
          .path = "model.visual",
          .blocks_path = "blocks",
          .input = input,
          .blocks = std::vector(blocks, block)};
}

// Its norm is left to the caller.
FeatureInput qwen_merger(Fields& config, const Architecture& model, const PatchInput& tower,
                         const char* first, const char* second) {
  const std::int64_t merged = tower.width() * tower.output.cell * tower.output.cell;
  return {.first = biased(first, merged, merged),
          .second = biased(second, merged,
                           read_size(config, "out_hidden_size", model.decoder().width()))};
}

void add_qwen_stacks(Fields& config, Architecture& model, const std::vector<Stack>& stacks,
                     std::int64_t usual_start, std::int64_t usual_image) {
  // The model cannot then be given images in transformers either.
  if (std::get<FeatureInput>(stacks.back().input).second->outputs() != model.decoder().width())
    return;
  const PatchInput& tower = stacks.front().patch_input();
  add_optional_tower(model, stacks,
                     {.tiling = Vision::Tiling::kArea,
                      .processors = {"Qwen2VL", "Qwen2_5_VL", "Qwen3VL"},
                      .tile_size = tower.patch_size * tower.output.cell,
                      .image_token = read_image_token(config, "image_token_id", usual_image),
                      .start_token = read_image_token(config, "vision_start_token_id", usual_start),
                      .end_token = read_image_token(config, "vision_end_token_id", usual_start + 1),
                      .mark = "{start}{image}{end}"});
}

Stack describe_windowed_tower(Fields& config) {
  const std::int64_t width = read_size(config, "hidden_size", 3584);
  const std::int64_t wide = read_size(config, "intermediate_size", 3420);
  const Activation activation = read_activation(config, "hidden_act", "silu");
  Block block = VitBlock{"norm1", {"attn.qkv"}, "attn.proj", "norm2", "", ""}.describe(
      width, read_size(config, "num_heads", 16), wide, activation, kTowerEpsilon);
  Mlp& mlp = block.op<Mlp>() = gated_mlp("mlp", width, wide, activation);
  mlp.up.has_bias = mlp.down.has_bias = true;
  for (Sublayer& sublayer : block.sublayers)
    sublayer.before->has_bias = sublayer.before->centres = false;

  Stack tower = qwen_tower(config, block, read_size(config, "depth", 32, kMostBlocks), 14);
  PatchInput& input = tower.patch_input();
  input.patches.has_bias = false;
  input.window = read_size(config, "window_size", 112) / input.output.cell / input.patch_size *
                 input.output.cell;
  if (input.window == 0) refuse("config.json: window_size is less than the pixels of a token");
  const auto full = config.get<std::set<std::int64_t>>("fullatt_block_indexes", {7, 15, 23, 31});
  for (std::int64_t index = 0; Block & own : tower.blocks)
    own.op<Attention>().in_windows = !full.contains(index++);
  return tower;
}

}  // namespace

void add_qwen3_tower(Fields& config, Architecture& model, const Numbers& section,
                     const std::optional<Numbers>& deepstack) {
  Fields own = nested_config(config, "vision_config");
  const std::int64_t width = read_size(own, "hidden_size", 1152);
  const std::int64_t blocks = read_size(own, "depth", 27, kMostBlocks);
  const Block block =
      VitBlock{"norm1", {"attn.qkv"}, "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2"}
          .describe(width, read_size(own, "num_heads", 16),
                    read_size(own, "intermediate_size", 4304),
                    read_activation(own, "hidden_act", "gelu_pytorch_tanh"), kTowerEpsilon);
  Stack tower = qwen_tower(own, block, blocks, 16);
  PatchInput& input = tower.patch_input();
  input.positions = {"pos_embed", read_size(own, "num_position_embeddings", 2304), width};
  input.fit = PatchInput::Fit::kBilinear;
  if (!side_of(input.positions->rows))
    refuse("config.json: num_position_embeddings must be a square");

  const Numbers early = deepstack ? own.get("deepstack_visual_indexes", *deepstack) : Numbers();
  if (std::ranges::adjacent_find(early, std::greater_equal()) != early.end() ||
      (!early.empty() && (early.front() < 0 || early.back() >= blocks)) ||
      early.size() > model.decoder().blocks.size())
    refuse(
        "config.json: deepstack_visual_indexes must rise within the tower's depth, and be no more "
        "than the text's layers");
  std::vector<Stack> stacks(1);
  for (std::size_t index = 0; index <= early.size(); ++index) {
    const bool is_early = index < early.size();
    FeatureInput merger = qwen_merger(own, model, input, "linear_fc1", "linear_fc2");
    merger.before = {"norm", is_early ? merger.first.inputs : width, kTowerEpsilon,
                     /*has_bias=*/true};
    merger.columns = {index * width, (index + 1) * width};
    if (is_early) {
      merger.added_after = index;
      input.output.layers.insert(input.output.layers.end() - 1, early[index] + 1);
    }
    stacks.push_back({.role = Role::kProjector,
                      .path = is_early ? fmt::format("model.visual.deepstack_merger_list.{}", index)
                                       : "model.visual.merger",
                      .input = merger});
  }
  stacks.front() = tower;
  put_rope_on_axes(model, section, /*takes_turns=*/true);
  deepstack ? add_qwen_stacks(config, model, stacks, 151652, 151655)
            : add_qwen_stacks(config, model, stacks, 248053, 248056);
}

Architecture describe_qwen2_5_vl(Fields& config) {
  // Published configs have the text model's settings at the top.
  const bool is_flat = !config.find<Json>("text_config");
  Fields nested = nested_config(config, "text_config");
  const LlamaDefaults defaults{.vocab_size = 152064,
                               .hidden_size = 8192,
                               .intermediate_size = 29568,
                               .layers = 80,
                               .heads = 64,
                               .kv_heads = 8,
                               .context = 32768,
                               .norm_epsilon = 1e-5,
                               .rope = {.theta = 1e6, .type_aliases = {{"mrope", "default"}}}};
  Architecture model = describe_qwen2_like(is_flat ? config : nested, defaults);
  const bool ties_text = model.head.is_tied;
  model = beside_towers(model, config, {.towers = {"model.visual"}});
  model.head.is_tied |= ties_text;
  model.gguf.reset();
  if (is_flat) model.files.nested_configs.clear();
  model.files.renames = {{"visual.", "model.visual."},
                         {"model.layers.", "model.language_model.layers."},
                         {"model.embed_tokens.", "model.language_model.embed_tokens."},
                         {"model.norm.", "model.language_model.norm."}};
  model.tokenizer.ignores_named_class = false;

  Fields own = nested_config(config, "vision_config");
  const Stack tower = describe_windowed_tower(own);
  FeatureInput merger = qwen_merger(own, model, tower.patch_input(), "mlp.0", "mlp.2");
  merger.before = {"ln_q", tower.feature_width(), kTowerEpsilon};
  put_rope_on_axes(model, {16, 24, 24}, /*takes_turns=*/false);
  add_qwen_stacks(
      config, model,
      {tower, {.role = Role::kProjector, .path = "model.visual.merger", .input = merger}}, 151652,
      151655);
  return model;
}

Architecture describe_qwen3_vl(Fields& config) {
  Fields text = nested_config(config, "text_config");
  Architecture model = beside_towers(describe_qwen3_like(text, {.vocab_size = 151936,
                                                                .intermediate_size = 22016,
                                                                .kv_heads = 32,
                                                                .head_dim = 128,
                                                                .context = 128000,
                                                                .rope = {.theta = 5e5}}),
                                     config, {.towers = {"model.visual"}});
  model.gguf.reset();
  add_qwen3_tower(config, model, {24, 20, 20}, Numbers{8, 16, 24});
  return model;
}

}  // namespace hone::arch
