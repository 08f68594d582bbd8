#include "worker/model/image_encoder.h"

#include "worker/ops/transfer.h"

namespace hone::models {
namespace {

// Each tile is a sequence.
std::shared_ptr<const Batch> batch_of_tiles(const ops::KernelPlan& plan, const Tensor& tiles,
                                            std::int64_t tokens) {
  const std::vector lengths(tiles.size(0), tokens);
  const Tensor bounds =
      at::arange(0, (tiles.size(0) + 1) * tokens, tokens, tiles.options().dtype(at::kInt));
  return std::make_shared<Batch>(
      Batch{.sequences = {lengths, lengths, bounds, bounds}, .plan = plan});
}

}  // namespace

ImageEncoder::ImageEncoder(const arch::Architecture& model, const Modules& modules)
    : vision_(*model.vision) {
  const arch::Stack& tower = *model.find(arch::Role::kTower);
  const auto& input = std::get<arch::PatchInput>(tower.input);
  const Scope scope{modules, tower.path};
  tower_unit_ = arch::units_of(model, tower).input;
  patches_ = &scope.linear(input.patches);
  positions_ = scope.embedding(input.positions).table;
  class_token_ = scope.tensor(input.class_token);
  input_norm_ = scope.norm(input.norm);
  blocks_ = make_blocks(model, tower, modules);

  const arch::Stack& projector = *model.find(arch::Role::kProjector);
  const auto& features = std::get<arch::FeatureInput>(projector.input);
  projector_unit_ = arch::units_of(model, projector).input;
  tower_layers_ = features.tower_layers;
  projector_ = make_layer(features.mlp, {modules, projector.path});
  newline_ = Scope{modules}.tensor(features.newline);
}

Tensor ImageEncoder::embed(const std::vector<ImageInput>& images, bool trains_tower,
                           BlockRunner& runner) const {
  const Tensor features =
      trains_tower ? read_together(images, runner) : read_frozen(images, runner);
  return runner.run(projector_unit_, [&] {
    Slots none;
    const Tensor projected = projector_->forward(features, none, {.plan = runner.plan()});
    return newline_ ? with_newlines(projected, images) : projected;
  });
}

Tensor ImageEncoder::embed_tiles(const Tensor& tiles, const Batch& batch) const {
  const std::int64_t count = tiles.size(0);
  const std::int64_t side = vision_.patch_size;
  const Tensor patches = tiles.unfold(1, side, side).unfold(2, side, side);
  Tensor tokens = patches_->forward(patches.reshape({-1, vision_.patch_values()}), batch)
                      .unflatten(0, {count, -1});
  if (class_token_)
    tokens = at::cat({ops::tracked(*class_token_).expand({count, 1, -1}), tokens}, 1);
  tokens = (tokens + ops::tracked(*positions_)).flatten(0, 1);
  return input_norm_ ? input_norm_->forward(tokens, batch) : tokens;
}

ops::Tensors ImageEncoder::run_tower(const ops::Tensors& groups, BlockRunner& runner) const {
  struct Reading {
    Hidden hidden;
    std::shared_ptr<const Batch> batch;
    ops::Tensors taken;
  };
  const auto take = [&](Reading& reading, std::int64_t depth) {
    for (std::size_t index = 0; index < tower_layers_.size(); ++index) {
      if (tower_layers_[index] == depth) reading.taken[index] = reading.hidden.sum();
    }
  };

  std::vector<Reading> readings;
  for (const Tensor& tiles : groups) {
    const auto batch = batch_of_tiles(runner.plan(), tiles, vision_.tokens_a_tile());
    const Tensor embedded = runner.run(tower_unit_, [&] { return embed_tiles(tiles, *batch); });
    take(readings.emplace_back(Hidden{embedded, {}}, batch, ops::Tensors(tower_layers_.size())), 0);
  }
  Slots none;
  for (std::int64_t depth = 1; const Block& block : blocks_) {
    for (Reading& reading : readings) {
      reading.hidden = runner.run(block, std::move(reading.hidden), none, reading.batch);
      take(reading, depth);
    }
    ++depth;
  }

  ops::Tensors features;
  for (Reading& reading : readings) {
    const Tensor by_tile =
        at::cat(std::exchange(reading, {}).taken, 1).unflatten(0, {-1, vision_.tokens_a_tile()});
    features.push_back(by_tile.slice(1, vision_.drops_first_token ? 1 : 0).flatten(0, 1));
  }
  return features;
}

Tensor ImageEncoder::read_together(const std::vector<ImageInput>& images,
                                   BlockRunner& runner) const {
  ops::Tensors tiles;
  for (const ImageInput& image : images) tiles.push_back(image.tiles);
  return run_tower({at::cat(tiles)}, runner).front();
}

// Where a job must be repeatable, an image's features cannot depend on which others the cache has.
Tensor ImageEncoder::read_frozen(const std::vector<ImageInput>& images, BlockRunner& runner) const {
  const at::NoGradGuard no_gradients;
  ops::Tensors groups;
  std::vector<std::int64_t> rows;
  for (const ImageInput& image : images) {
    if (image.features.defined()) continue;
    groups.push_back(image.tiles);
    rows.push_back(image.tiles.size(0) * vision_.features_a_tile());
  }
  const bool reads_apart =
      groups.empty() || runner.plan().is_cpu || at::globalContext().deterministicAlgorithms();
  const ops::Tensors made =
      reads_apart ? run_tower(groups, runner)
                  : run_tower({at::cat(groups)}, runner).front().split_with_sizes(rows);
  ops::Tensors features;
  for (auto next = made.begin(); const ImageInput& image : images) {
    features.push_back(image.features.defined() ? image.features : *next++);
    if (image.keep) image.keep(features.back());
  }
  return at::cat(features);
}

// It also leaves out the features of padding.
Tensor ImageEncoder::with_newlines(const Tensor& projected,
                                   const std::vector<ImageInput>& images) const {
  std::vector<std::int32_t> rows;
  for (std::int64_t first = 0; const ImageInput& image : images) {
    for (const std::int32_t row : vision_.token_rows(image.size))
      rows.push_back(static_cast<std::int32_t>(row == arch::Vision::kNewline ? projected.size(0)
                                                                             : first + row));
    first += vision_.tiles_of(image.size) * vision_.features_a_tile();
  }
  // The newline's gradient is a sum over many rows, which half precision would not hold.
  return at::cat({projected, ops::tracked(*newline_)})
      .to(at::kFloat)
      .index_select(0, ops::send_together({rows}, projected.device()).front())
      .to(projected.scalar_type());
}

}  // namespace hone::models
