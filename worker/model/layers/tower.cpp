#include "worker/model/layers/tower.h"

namespace hone::models {
namespace {

Mlp mlp(const arch::Tower& tower, const Scope& scope) {
  return {.up = scope.linear(tower.hidden_size, {{"fc1", tower.intermediate_size}}, true),
          .down = scope.linear(tower.intermediate_size, {{"fc2", tower.hidden_size}}, true),
          .activation = tower.activation,
          .gated = false};
}

Block block(const arch::Tower& tower, const Scope& scope, std::size_t index) {
  const std::int64_t width = tower.hidden_size;
  const Scope own = scope / "self_attn";
  return {.index = index,
          .attention_norm = scope.layer_norm("layer_norm1", width, tower.norm_epsilon),
          .attention = {.qkv = own.linear(
                            width, {{"q_proj", width}, {"k_proj", width}, {"v_proj", width}}, true),
                        .output = own.linear(width, {{"out_proj", width}}, true),
                        .layout = {tower.heads, tower.heads, width / tower.heads},
                        .options = {.scale = 1 / std::sqrt(width / tower.heads), .causal = false}},
          .mlp_norm = scope.layer_norm("layer_norm2", width, tower.norm_epsilon),
          .mlp = mlp(tower, scope / "mlp")};
}

void declare_ending(const arch::Tower& tower, const Scope& scope) {
  const std::int64_t width = tower.hidden_size;
  scope.layer_norm("post_layernorm", width, tower.norm_epsilon);
  if (!tower.has_pooling_head) return;
  const Scope head = scope / "head";
  head.tensor("probe", {1, 1, width});
  head.tensor("attention.in_proj_weight", {3 * width, width});
  head.tensor("attention.in_proj_bias", {3 * width});
  head.linear(width, {{"attention.out_proj", width}}, true);
  head.layer_norm("layernorm", width, tower.norm_epsilon);
  mlp(tower, head / "mlp");
}

// Each tile is a sequence.
std::shared_ptr<const Batch> batch_of(const ops::KernelPlan& plan, const Tensor& tiles,
                                      std::int64_t tokens) {
  const std::vector lengths(tiles.size(0), tokens);
  const Tensor bounds =
      at::arange(0, (tiles.size(0) + 1) * tokens, tokens, tiles.options().dtype(at::kInt));
  return std::make_shared<Batch>(
      Batch{.sequences = {lengths, lengths, bounds, bounds}, .plan = plan});
}

}  // namespace

Tower::Tower(const arch::Vision& vision, const Scope& scope, std::size_t first_unit)
    : vision_(vision) {
  const arch::Tower& tower = vision.tower;
  const std::int64_t width = tower.hidden_size;
  const Scope own = scope.in_unit(first_unit, arch::Component::kTower);
  const Scope embeddings = own / "embeddings";
  // A convolution whose stride is its size is a product with each patch.
  patches_ = embeddings.linear(tower.patch_values(), {{"patch_embedding", width}}, !tower.is_clip);
  patches_->weight->shape = {width, 3, tower.patch_size, tower.patch_size};
  positions_ = embeddings.embedding("position_embedding", tower.tokens(), width);
  if (tower.is_clip) {
    opening_ = &embeddings.tensor("class_embedding", {width}).weight;
    embedding_norm_ = own.layer_norm("pre_layrnorm", width, tower.norm_epsilon);
  }
  for (std::int64_t index = 0; index < tower.blocks; ++index) {
    const bool is_used = index < vision.used_blocks();
    const Block next = block(
        tower, ((is_used ? own : own.idle()) / "encoder.layers").block(index, first_unit), index);
    if (is_used) blocks_.push_back(next);
  }
  declare_ending(tower, own.idle());
}

Tensor Tower::embed(const Tensor& tiles, const Batch& batch) const {
  const arch::Tower& tower = vision_.tower;
  const std::int64_t count = tiles.size(0);
  const Tensor patches = tiles.unfold(1, tower.patch_size, tower.patch_size)
                             .unfold(2, tower.patch_size, tower.patch_size);
  Tensor tokens = patches_->forward(patches.reshape({-1, tower.patch_values()}), batch)
                      .unflatten(0, {count, -1});
  if (opening_) tokens = at::cat({ops::tracked(*opening_).expand({count, 1, -1}), tokens}, 1);
  tokens = (tokens + ops::tracked(positions_.table->weight)).flatten(0, 1);
  return embedding_norm_ ? embedding_norm_->forward({tokens, {}}, batch).out : tokens;
}

ops::Tensors Tower::read(const ops::Tensors& groups, BlockRunner& runner) const {
  struct Reading {
    Hidden hidden;
    std::shared_ptr<const Batch> batch;
    ops::Tensors taken;
  };
  const std::vector<std::int64_t>& layers = vision_.feature_layers;
  const auto take = [&](Reading& reading, std::int64_t depth) {
    for (std::size_t index = 0; index < layers.size(); ++index) {
      if (layers[index] == depth) reading.taken[index] = reading.hidden.sum();
    }
  };
  std::vector<Reading> readings;
  for (const Tensor& tiles : groups) {
    const auto batch = batch_of(runner.plan(), tiles, vision_.tower.tokens());
    const Tensor embedded =
        runner.run(patches_->weight->unit, [&] { return embed(tiles, *batch); });
    take(readings.emplace_back(Hidden{embedded, {}}, batch, ops::Tensors(layers.size())), 0);
  }
  for (const Block& next : blocks_) {
    for (Reading& reading : readings) {
      reading.hidden = runner.run(next, std::move(reading.hidden), {}, reading.batch);
      take(reading, static_cast<std::int64_t>(next.index) + 1);
    }
  }

  ops::Tensors features;
  for (Reading& reading : readings) {
    const Tensor by_tile =
        at::cat(std::exchange(reading, {}).taken, 1).unflatten(0, {-1, vision_.tower.tokens()});
    features.push_back(by_tile.slice(1, vision_.drops_first_token ? 1 : 0).flatten(0, 1));
  }
  return features;
}

}  // namespace hone::models
