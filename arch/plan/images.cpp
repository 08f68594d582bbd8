#include "arch/plan/images.h"

namespace hone::arch {
namespace {

const Mlp& mlp_of(const Block& block) {
  const Op& last = block.sublayers.back().op;
  const auto* convolution = std::get_if<Convolution>(&last);
  return convolution ? convolution->mlp : std::get<Mlp>(last);
}

// The states that a trained block keeps besides those of a plain vision transformer.
double further_states(const Block& block) {
  double states = 0;
  for (const Sublayer& sublayer : block.sublayers)
    states += (sublayer.after ? 2 : 0) + (sublayer.gain ? 1 : 0);
  const auto* attention = std::get_if<Attention>(&block.sublayers.front().op);
  if (!attention) return states - 4;
  return states + (attention->qk_norms ? 3 : 0) + (attention->qkv.is_clipped ? 8 : 0);
}

LayerMemory memory_of_tower(const Stack& tower, const Vision& vision, const KernelPlan& plan,
                            const ImageLoad& load) {
  const PatchInput& input = tower.patch_input();
  const std::int64_t side = vision.is_native() ? vision.tile_size : input.tile_size;
  const double element = plan.element_size();
  const double pixels = load.tiles * 3 * side * side;
  // A CPU takes a few tiles of one image at a time through a block.
  const double at_once =
      vision.is_native() ? load.most_tiles : std::min<double>(load.most_tiles, kTilesAtOnce);
  const double share = plan.is_cpu ? std::min(1.0, at_once / load.tiles) : 1;
  double tokens = load.tiles * input.tokens_of({side, side});
  const double taken = element * tokens * input.width() * (std::ssize(input.output.layers) + 1);

  LayerMemory trained{pixels * (1 + element * input.frames)};
  double frozen = 2 * kFloatBytes * pixels * (vision.is_native() ? share : 1);
  for (std::int64_t depth = 1; const Block& block : tower.blocks) {
    if (block.downsampling) tokens /= 4;
    const Mlp& mlp = mlp_of(block);
    const double width = tower.width_after(depth++);
    const double state = element * width;
    const double wide = element * mlp.down.inputs;
    frozen = std::max(frozen, share * tokens * 3 * (state + wide));

    const double normed = plan.has(Kernel::kLayerNorm) ? state : kFloatBytes * width;
    const double attended = plan.is_cpu ? kFloatBytes * width : state;
    const double wides = (mlp.activation == Activation::kQuickGelu || mlp.is_gated() ? 3 : 2) +
                         (mlp.up.is_clipped ? 3 : 0);
    const double kept =
        tokens * (2 * normed + (3 + further_states(block)) * state + 4 * attended + wide * wides);
    trained.kept += load.recomputes ? tokens * state : kept;
    trained.temporary =
        std::max(trained.temporary, (load.recomputes ? kept : 0) + 2 * tokens * wide);
  }
  // Its maps are scaled, and then joined.
  const double scaled =
      2 * element * load.tiles * input.output.side * input.output.side * tower.feature_width();
  if (!load.trains_towers) return {pixels, taken + std::max(frozen, scaled)};
  return {trained.kept, std::max(trained.temporary, scaled)};
}

LayerMemory memory_of_projector(const FeatureInput& input, const TrainingMode& mode, double tiles) {
  const std::int64_t values = input.first.inputs * (input.before ? 2 : 1) +
                              (input.second ? 2 * input.second->inputs : 0) +
                              (input.after ? 2 * input.after->width : 0) +
                              (input.added_after ? input.second->outputs() : 0);
  return {tiles * input.rows_a_tile * mode.plan.element_size() * values};
}

LayerMemory memory_of_aggregator(const Stack& stack, double cells, const TrainingMode& mode,
                                 const ImageLoad& load) {
  const auto& layer = std::get<CellAttention>(stack.blocks.front().sublayers.front().op);
  const LayerMemory block = memory_of(layer, {cells}, mode);
  if (load.has_backward && !load.recomputes)
    return {block.kept * stack.blocks.size(), block.temporary};
  return {cells * mode.plan.element_size() * layer.input.inputs * stack.blocks.size(),
          block.kept + block.temporary};
}

double products_of_tower(const Stack& tower, ImageSize tile) {
  const PatchInput& input = tower.patch_input();
  std::int64_t tokens = input.tokens_of(tile);
  double products = input.patches.size() * tokens;
  for (const Block& block : tower.blocks) {
    if (block.downsampling) {
      tokens /= 4;
      products += block.downsampling->convolution.size() * tokens;
    }
    for (const Sublayer& sublayer : block.sublayers) {
      const LayerProducts own =
          std::visit([&](const auto& op) { return products_of(op, tokens, 0); }, sublayer.op);
      const auto* attention = std::get_if<Attention>(&sublayer.op);
      const double seen =
          attention && attention->in_windows
              ? std::min(1.0, static_cast<double>(input.window * input.window) / tokens)
              : 1;
      products += own.with_weights + seen * own.between_states;
    }
  }
  return products;
}

}  // namespace

void ImageCounts::add(const ImageLayout& image) {
  const auto own = static_cast<double>(image.nominal_tiles());
  tiles += own;
  most_tiles = std::max(most_tiles, own);
  cells += static_cast<double>(image.grid.area());
}

LayerMemory memory_of_images(const Architecture& model, const TrainingMode& mode,
                             const ImageLoad& load) {
  LayerMemory total;
  if (load.tiles == 0) return total;
  const Vision& vision = *model.vision;
  for (const Stack& stack : model.stacks) {
    LayerMemory own;
    if (stack.role == Role::kTower) own = memory_of_tower(stack, vision, mode.plan, load);
    if (stack.role == Role::kProjector)
      own = memory_of_projector(std::get<FeatureInput>(stack.input), mode, load.tiles);
    if (stack.role == Role::kAggregator)
      own = memory_of_aggregator(stack, std::min(load.cells, load.tiles * vision.tokens_a_tile),
                                 mode, load);
    total = {total.kept + own.kept, std::max(total.temporary, own.temporary)};
  }
  return total;
}

double products_of_image(const Architecture& model, const ImageLayout& image, bool trains_towers) {
  double products = 0;
  for (const Stack& stack : model.stacks) {
    if (stack.role == Role::kTower && trains_towers) {
      const std::int64_t side = stack.patch_input().tile_size;
      products +=
          image.tiles * products_of_tower(stack, side > 0 ? ImageSize{side, side} : image.tile);
    } else if (const auto* input = std::get_if<FeatureInput>(&stack.input)) {
      products += image.nominal_tiles() * input->rows_a_tile *
                  (input->first.size() + (input->second ? input->second->size() : 0));
    } else if (stack.role == Role::kAggregator) {
      const auto& layer = std::get<CellAttention>(stack.blocks.front().sublayers.front().op);
      products += stack.blocks.size() * products_of(layer, image.grid.area(), 0).with_weights;
    }
  }
  return products;
}

}  // namespace hone::arch
