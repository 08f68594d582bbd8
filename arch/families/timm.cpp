// Towers in timm's files, whose config.json gives an `architecture` by name, and perhaps
// `model_args` that change its sizes.
#include <map>

#include "arch/families/config_fields.h"
#include "arch/families/towers.h"
#include "common/base/pattern.h"

namespace hone::arch {
namespace {

using Sizes = std::vector<std::int64_t>;

Json convnext_args(const Sizes& depths, std::int64_t width, bool has_filters) {
  return {{"depths", depths},
          {"dims", {width, 2 * width, 4 * width, 8 * width}},
          {"conv_mlp", has_filters}};
}

Json siglip_args(std::int64_t patch, std::int64_t width, std::int64_t depth, std::int64_t heads,
                 double ratio) {
  return {{"patch_size", patch},
          {"embed_dim", width},
          {"depth", depth},
          {"num_heads", heads},
          {"mlp_ratio", ratio}};
}

// A SigLIP's name goes on with its resolution.
const std::map<std::string, Json>& timm_architectures() {
  static const std::map<std::string, Json> kArgs = [] {
    std::map<std::string, Json> args = {
        {"convnext_atto", convnext_args({2, 2, 6, 2}, 40, true)},
        {"convnext_femto", convnext_args({2, 2, 6, 2}, 48, true)},
        {"convnext_pico", convnext_args({2, 2, 6, 2}, 64, true)},
        {"convnext_nano", convnext_args({2, 2, 8, 2}, 80, true)},
        {"convnext_tiny", convnext_args({3, 3, 9, 3}, 96, false)},
        {"convnext_small", convnext_args({3, 3, 27, 3}, 96, false)},
        {"convnext_base", convnext_args({3, 3, 27, 3}, 128, false)},
        {"convnext_large", convnext_args({3, 3, 27, 3}, 192, false)},
        {"convnext_large_mlp", convnext_args({3, 3, 27, 3}, 192, false)},
        {"convnext_xlarge", convnext_args({3, 3, 27, 3}, 256, false)},
        {"convnext_xxlarge", convnext_args({3, 4, 30, 3}, 384, false)},
        {"vit_base_patch16_siglip", siglip_args(16, 768, 12, 12, 4)},
        {"vit_large_patch16_siglip", siglip_args(16, 1024, 24, 16, 4)},
        {"vit_so400m_patch14_siglip", siglip_args(14, 1152, 27, 16, 3.7362)}};
    args["convnext_xxlarge"]["norm_eps"] = 1e-5;
    return args;
  }();
  return kArgs;
}

Stack describe_convnext(Fields& args, std::int64_t side) {
  const auto depths = args.require<Sizes>("depths");
  const auto widths = args.require<Sizes>("dims");
  const auto is_in_range = [](const Sizes& sizes, std::int64_t most) {
    return sizes.size() == 4 && std::ranges::min(sizes) > 0 && std::ranges::max(sizes) <= most;
  };
  if (!is_in_range(depths, kMostBlocks) || !is_in_range(widths, kLargestSize) || side < 32)
    refuse("a ConvNeXt needs four depths, four dims, and 32 pixels or more");
  const auto norm = [&](const std::string& path, std::int64_t width) {
    return Norm{path, width, args.get("norm_eps", 1e-6), /*has_bias=*/true};
  };
  const auto pointwise = [&](const char* path, std::int64_t inputs, std::int64_t outputs) {
    return args.require<bool>("conv_mlp") ? convolution(path, outputs, {inputs, 1, 1})
                                          : biased(path, inputs, outputs);
  };
  Stack stack{.role = Role::kTower,
              .blocks_path = "stages",
              .input = PatchInput{.patches = convolution("stem.0", widths[0], {3, 4, 4}),
                                  .patch_size = 4,
                                  .tile_size = side,
                                  .norm = norm("stem.1", widths[0])}};
  for (std::size_t stage = 0; stage < depths.size(); ++stage) {
    const std::int64_t width = widths[stage];
    const Convolution layer{convolution("conv_dw", width, {1, 7, 7}), norm("norm", width),
                            Mlp{pointwise("mlp.fc1", width, 4 * width),
                                pointwise("mlp.fc2", 4 * width, width), Activation::kGelu}};
    for (std::int64_t index = 0; index < depths[stage]; ++index) {
      Block& block = stack.blocks.emplace_back();
      block.sublayers = {{.op = layer, .gain = BareTensor{"gamma", {width}}}};
      block.path = fmt::format("{}.blocks.{}", stage, index);
      if (stage == 0 || index > 0) continue;
      const std::string path = fmt::format("stages.{}.downsample.", stage);
      block.downsampling = {norm(path + "0", widths[stage - 1]),
                            convolution(path + "1", width, {widths[stage - 1], 2, 2})};
    }
    stack.patch_input().output.layers.push_back(std::ssize(stack.blocks));
  }
  return stack;
}

Stack describe_timm_siglip(Fields& args, std::int64_t own_size) {
  constexpr double kEpsilon = 1e-6;
  const std::int64_t width = read_size(args, "embed_dim", 0);
  const std::int64_t blocks = read_size(args, "depth", 0, kMostBlocks);
  const std::int64_t side = read_size(args, "img_size", own_size, kLargestTile);
  const std::int64_t patch = read_size(args, "patch_size", 0, side);
  const Block block =
      VitBlock{"norm1", {"attn.qkv"}, "attn.proj", "norm2", "mlp.fc1", "mlp.fc2"}.describe(
          width, read_size(args, "num_heads", 0),
          static_cast<std::int64_t>(width * read_factor(args, "mlp_ratio", 0)), Activation::kGelu,
          kEpsilon);
  const std::int64_t rows = (side / patch) * (side / patch);
  return {
      .role = Role::kTower,
      .blocks_path = "blocks",
      .input = PatchInput{.patches = convolution("patch_embed.proj", width, {3, patch, patch}),
                          .patch_size = patch,
                          .tile_size = side,
                          .positions = Embedding{"pos_embed", rows, width, {}, {1, rows, width}},
                          .output = TowerOutput{.layers = {blocks}}},
      .blocks = std::vector(blocks, block),
      .final_norm = Norm{"norm", width, kEpsilon, /*has_bias=*/true}};
}

}  // namespace

Stack describe_timm_tower(Fields& config, std::int64_t resolution) {
  const auto name = config.require<std::string>("architecture");
  const bool is_siglip = Pattern(R"(vit_.*_siglip_\d{1,4})", "architecture").matches(name);
  const auto known = timm_architectures().find(is_siglip ? name.substr(0, name.rfind('_')) : name);
  if (known == timm_architectures().end() || (!is_siglip && name.starts_with("vit")))
    refuse("timm's {} is not supported as a tower; Hone knows {}", name,
           fmt::join(timm_architectures() | std::views::keys, ", "));
  Json given = known->second;
  given.update(config.get("model_args", Json::object()));
  Fields args(given, "config.json: model_args");
  const Sizes input = Fields(config.get("pretrained_cfg", Json::object()), "config.json")
                          .get<Sizes>("input_size", {3, 224, 224});
  if (input.size() != 3 || input.back() > kLargestTile)
    refuse("config.json: input_size cannot be {}", fmt::join(input, ", "));
  Stack stack = is_siglip ? describe_timm_siglip(args, std::stoi(name.substr(name.rfind('_') + 1)))
                          : describe_convnext(args, resolution > 0 ? resolution : input.back());
  args.refuse_unread();
  return stack;
}

}  // namespace hone::arch
