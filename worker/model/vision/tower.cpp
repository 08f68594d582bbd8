#include "worker/model/vision/tower.h"

#include <numeric>

#include "worker/model/vision/maps.h"
#include "worker/ops/transfer.h"

namespace hone::models {
namespace {

using Table = std::vector<std::int32_t>;

// Where a group's patches lie, in the order in which the blocks have them.
struct PatchTables {
  std::vector<std::int64_t> tile_lengths;
  std::vector<std::int64_t> window_lengths;
  // Their numbers in the order of rows.
  Table order;
  Table rows;
  Table columns;

  void add_patches(arch::ImageSize grid, std::int64_t window) {
    const std::int64_t first = std::ssize(order);
    const std::int64_t side = window > 0 ? window : std::max(grid.height, grid.width);
    for (std::int64_t top = 0; top < grid.height; top += side) {
      for (std::int64_t left = 0; left < grid.width; left += side) {
        const arch::ImageSize size{std::min(side, grid.height - top),
                                   std::min(side, grid.width - left)};
        window_lengths.push_back(size.area());
        for (std::int64_t index = 0; index < size.area(); ++index) {
          rows.push_back(static_cast<std::int32_t>(top + index / size.width));
          columns.push_back(static_cast<std::int32_t>(left + index % size.width));
          order.push_back(
              static_cast<std::int32_t>(first + rows.back() * grid.width + columns.back()));
        }
      }
    }
  }
};

Table bounds_of(const std::vector<std::int64_t>& lengths) {
  Table bounds(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), bounds.begin() + 1);
  return bounds;
}

Tensor joined(const ops::Tensors& tensors, std::int64_t dimension = 0) {
  return tensors.size() == 1 ? tensors.front() : at::cat(tensors, dimension);
}

}  // namespace

Tower::Tower(const arch::Architecture& model, const arch::Stack& stack, const Modules& modules)
    : stack_(stack),
      input_(stack.patch_input()),
      units_(arch::units_of(model, stack)),
      blocks_(make_blocks(model, stack, modules)),
      ropes_(stack) {
  const Scope scope{modules, stack.path};
  patches_ = &scope.linear(input_.patches);
  pixel_norm_ = scope.norm(input_.pixel_norm);
  patch_norm_ = scope.norm(input_.patch_norm);
  if (input_.positions) positions_ = scope.embedding(*input_.positions).table;
  class_token_ = scope.tensor(input_.class_token);
  input_norm_ = scope.norm(input_.norm);
  final_norm_ = scope.norm(stack.final_norm);
  if (const auto& standardisation = input_.output.standardisation) {
    standard_bias_ = scope.tensor(standardisation->bias);
    standard_scale_ = scope.tensor(standardisation->scale);
  }
}

arch::ImageSize Tower::grid_of(const Tensor& tiles) const {
  return {tiles.size(1) / input_.patch_size, tiles.size(2) / input_.patch_size};
}

// Each tile is a sequence.
Tower::Reading Tower::lay_out(const ops::Tensors& group, const ops::KernelPlan& plan) const {
  Reading reading{.taken = ops::Tensors(input_.output.layers.size())};
  for (auto first = group.begin(); first != group.end();) {
    const auto end = std::find_if(first, group.end(), [&](const Tensor& other) {
      return other.sizes().slice(1) != first->sizes().slice(1);
    });
    reading.tiles.push_back(joined({first, end}));
    first = end;
  }
  const bool is_native = input_.tile_size == 0;
  PatchTables tables;
  for (const Tensor& tiles : reading.tiles) {
    for (std::int64_t tile = 0; tile < tiles.size(0); ++tile) {
      tables.tile_lengths.push_back(input_.tokens_of({tiles.size(1), tiles.size(2)}));
      if (is_native) tables.add_patches(grid_of(tiles), input_.window);
    }
  }
  Table back(tables.order.size());
  for (std::int32_t place = 0; const std::int32_t patch : tables.order) back[patch] = place++;
  tables.rows.insert(tables.rows.end(), tables.columns.begin(), tables.columns.end());
  const Table tile_bounds = bounds_of(tables.tile_lengths);
  const Table window_bounds = bounds_of(tables.window_lengths);
  const ops::Tensors sent = ops::send_together(
      {tile_bounds, window_bounds, tables.rows, tables.order, back}, group.front().device());

  reading.batch = std::make_shared<Batch>(Batch{
      .axis_positions = is_native ? sent[2].view({2, -1}) : Tensor(),
      .sequences = ops::Sequences{tables.tile_lengths, tables.tile_lengths, sent[0], sent[0]},
      .windows = ops::Sequences{tables.window_lengths, tables.window_lengths, sent[1], sent[1]},
      .plan = plan});
  ropes_.fill(*reading.batch);
  if (input_.window > 0)
    std::tie(reading.to_windows, reading.from_windows) = std::tie(sent[3], sent[4]);
  return reading;
}

Tensor Tower::patches_of(const Tensor& tiles) const {
  const std::int64_t side = input_.patch_size;
  // [tiles, rows, columns, colours, side, side]
  const Tensor squares = tiles.unfold(1, side, side).unfold(2, side, side);
  const Tensor ordered = input_.patches.filter.empty()
                             ? squares.permute({0, 1, 2, 4, 5, 3})
                             : squares.unsqueeze(4).expand({-1, -1, -1, -1, input_.frames, -1, -1});
  return ordered.reshape({-1, input_.patches.inputs});
}

Tensor Tower::positions_for(arch::ImageSize grid) const {
  using enum arch::PatchInput::Fit;
  Tensor table = ops::tracked(*positions_);
  if (input_.fit == kHalves || input_.fit == kAlternating) {
    const ops::Tensors axes =
        input_.fit == kHalves ? table.chunk(2) : table.unflatten(0, {-1, 2}).unbind(1);
    return (axes[0].slice(0, 0, grid.width) + axes[1].slice(0, 0, grid.height).unsqueeze(1))
        .flatten(0, 1);
  }
  const std::int64_t first = class_token_ ? 1 : 0;
  const std::int64_t side = *arch::side_of(table.size(0) - first);
  if (grid == arch::ImageSize{side, side}) return table;
  const Tensor scaled =
      resized(table.slice(0, first).reshape({1, side, side, -1}), grid,
              input_.fit == kBicubic ? Interpolation::kBicubic : Interpolation::kBilinearByCorners);
  return at::cat({table.slice(0, 0, first), scaled.flatten(0, 2)});
}

Tensor Tower::embed(const Reading& reading) const {
  const Batch& batch = *reading.batch;
  ops::Tensors parts;
  std::vector<std::int64_t> counts;
  for (const Tensor& tiles : reading.tiles)
    counts.push_back(parts.emplace_back(patches_of(tiles)).size(0));
  Tensor patches = joined(std::exchange(parts, {}));
  if (pixel_norm_) patches = pixel_norm_->forward(patches, batch);
  patches = patches_->forward(patches, batch);
  if (patch_norm_) patches = patch_norm_->forward(patches, batch);

  for (auto tiles = reading.tiles.begin(); const Tensor& own : patches.split_with_sizes(counts)) {
    Tensor tokens = own.unflatten(0, {tiles->size(0), -1});
    if (class_token_)
      tokens = at::cat({ops::tracked(*class_token_).expand({tokens.size(0), 1, -1}), tokens}, 1);
    if (positions_) tokens = tokens + positions_for(grid_of(*tiles));
    parts.push_back(tokens.flatten(0, 1));
    ++tiles;
  }
  Tensor tokens = joined(parts);
  if (input_norm_) tokens = input_norm_->forward(tokens, batch);
  return reading.to_windows.defined() ? tokens.index_select(0, reading.to_windows) : tokens;
}

Tensor Tower::finished(const Tensor& cells) const {
  const arch::TowerOutput& output = input_.output;
  const at::ScalarType dtype = cells.scalar_type();
  Tensor features = output.pools ? cells.mean(1, false, at::kFloat).to(dtype) : cells.flatten(0, 1);
  if (output.scale != 1) features = features.to(at::kFloat) * output.scale;
  if (standard_bias_) features = (features - standard_bias_->value) * standard_scale_->value;
  if (output.norm_epsilon) features = ops::plain_rms_norm(features, *output.norm_epsilon);
  return features.to(dtype);
}

ops::Tensors Tower::features_of(const Reading& reading) const {
  const arch::TowerOutput& output = input_.output;
  std::vector<ops::Tensors> maps(reading.tiles.size());
  for (std::size_t layer = 0; layer < output.layers.size(); ++layer) {
    Tensor states = reading.taken[layer];
    if (final_norm_ && output.layers[layer] == std::ssize(blocks_))
      states = final_norm_->forward(states, *reading.batch);
    if (reading.from_windows.defined()) states = states.index_select(0, reading.from_windows);
    const auto halvings = std::ranges::count_if(
        stack_.blocks | std::views::take(output.layers[layer]),
        [](const arch::Block& block) { return block.downsampling.has_value(); });
    for (std::int64_t first = 0, index = 0; const Tensor& tiles : reading.tiles) {
      const arch::ImageSize grid{grid_of(tiles).height >> halvings,
                                 grid_of(tiles).width >> halvings};
      const std::int64_t rows = tiles.size(0) * (grid.area() + (class_token_ ? 1 : 0));
      Tensor map = states.narrow(0, std::exchange(first, first + rows), rows)
                       .unflatten(0, {tiles.size(0), -1});
      map = map.slice(1, output.drops_first_token ? 1 : 0);
      // With a token more or less than it has patches, it is only a row.
      map = map.unflatten(1, {map.size(1) == grid.area() ? grid.height : 1, -1});
      maps[index++].push_back(
          output.side > 0 ? resized(map, {output.side, output.side}, Interpolation::kBilinear)
                          : map);
    }
  }
  ops::Tensors features;
  for (ops::Tensors& own : maps) {
    const Tensor map = joined(std::exchange(own, {}), 3);
    features.push_back(finished(by_cell(map, output.cell)).unflatten(0, {map.size(0), -1}));
  }
  return features;
}

ops::Tensors Tower::read(const std::vector<ops::Tensors>& groups, BlockRunner& runner) const {
  const auto take = [&](Reading& reading, std::int64_t depth) {
    for (std::size_t index = 0; index < reading.taken.size(); ++index) {
      if (input_.output.layers[index] == depth) reading.taken[index] = reading.hidden.sum();
    }
  };
  std::vector<Reading> readings;
  for (const ops::Tensors& group : groups) {
    Reading& reading = readings.emplace_back(lay_out(group, runner.plan()));
    reading.hidden.branch = runner.run(units_.input, [&] { return embed(reading); });
    take(reading, 0);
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
  for (auto group = groups.begin(); Reading & reading : readings) {
    ops::Tensors joint;
    const auto finish = [&] {
      joint = features_of(std::exchange(reading, {}));
      return joint.back();
    };
    units_.output == units_.input ? finish() : runner.run(units_.output, finish);
    auto next = joint.begin();
    for (std::int64_t first = 0; const Tensor& tiles : *group++) {
      if (first == next->size(0)) std::tie(first, next) = std::pair(0, next + 1);
      features.push_back(next->narrow(0, first, tiles.size(0)).flatten(0, 1));
      first += tiles.size(0);
    }
  }
  return features;
}

}  // namespace hone::models
