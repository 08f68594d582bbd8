#include "worker/model/vision/image_encoder.h"

#include "arch/plan/images.h"

namespace hone::models {
namespace {

// One tower's features of each of the images.
ops::Tensors read_with(const Tower& tower, std::size_t number,
                       const std::vector<const ImageInput*>& images, bool apart,
                       BlockRunner& runner) {
  if (images.empty()) return {};
  std::vector<ops::Tensors> groups(apart ? 0 : 1);
  std::vector<std::size_t> pieces;
  for (const ImageInput* image : images) {
    const Tensor& tiles = image->tiles[number];
    const ops::Tensors own =
        apart && runner.plan().is_cpu ? tiles.split(arch::kTilesAtOnce) : ops::Tensors{tiles};
    pieces.push_back(own.size());
    for (const Tensor& piece : own)
      (apart ? groups.emplace_back() : groups.front()).push_back(piece);
  }
  const ops::Tensors made = tower.read(groups, runner);
  ops::Tensors features;
  for (auto next = made.begin(); const std::size_t count : pieces) {
    features.push_back(count == 1 ? *next : at::cat(at::TensorList(&*next, count)));
    next += static_cast<std::ptrdiff_t>(count);
  }
  return features;
}

}  // namespace

ImageEncoder::ImageEncoder(const arch::Architecture& model, const Modules& modules)
    : model_(model) {
  for (std::size_t number = 0; number < model.stacks.size(); ++number) {
    const arch::Stack& stack = model.stacks[number];
    if (stack.role == arch::Role::kTower) towers_.emplace_back(model, stack, modules);
    if (stack.role == arch::Role::kProjector)
      projectors_.try_emplace(number, model, stack, modules);
    if (stack.role == arch::Role::kAggregator)
      aggregators_.try_emplace(number, model, stack, modules);
  }
}

// Where a job must be repeatable, an image's features cannot depend on which others the cache has.
ops::Tensors ImageEncoder::read_towers(const std::vector<ImageInput>& images, bool trains,
                                       BlockRunner& runner) const {
  const at::AutoGradMode gradients(trains && at::GradMode::is_enabled());
  const bool apart =
      !trains && (runner.plan().is_cpu || at::globalContext().deterministicAlgorithms());
  std::map<std::int32_t, ops::Tensors> features;
  std::vector<const ImageInput*> unread;
  for (const ImageInput& image : images) {
    if (features.try_emplace(image.number, image.features).second && image.features.empty())
      unread.push_back(&image);
  }
  for (std::size_t number = 0; number < towers_.size(); ++number) {
    for (auto image = unread.begin();
         const Tensor& own : read_with(towers_[number], number, unread, apart, runner))
      features.at((*image++)->number).push_back(own);
  }
  for (const ImageInput* image : unread) {
    if (image->keep) image->keep(features.at(image->number));
  }
  ops::Tensors all;
  for (std::size_t number = 0; number < towers_.size(); ++number) {
    ops::Tensors own;
    for (const ImageInput& image : images) own.push_back(features.at(image.number)[number]);
    all.push_back(at::cat(own));
  }
  return all;
}

ImageStates ImageEncoder::read(const Batch& batch, bool trains_towers, BlockRunner& runner) const {
  // By the numbers of the stacks.
  ops::Tensors outputs = read_towers(batch.images, trains_towers, runner);
  ImageStates states;
  std::shared_ptr<Cells> cells;
  for (std::size_t number = outputs.size(); !arch::is_text(model_.stacks[number].role); ++number) {
    const auto& input = model_.stacks[number].input;
    Tensor output;
    if (const auto* features = std::get_if<arch::FeatureInput>(&input)) {
      output = states.tokens =
          projectors_.at(number).forward(outputs[features->source], batch.images, runner);
      if (features->added_after) {
        states.updates[*features->added_after] = [&batch, output](const Hidden& hidden) {
          return Hidden{hidden.sum().index_add(0, batch.image_rows, output), {}};
        };
      }
    } else if (const auto* query = std::get_if<arch::QueryInput>(&input)) {
      ops::Tensors maps;
      for (const std::size_t source : query->sources)
        maps.push_back(std::exchange(outputs[source], {}));
      cells =
          std::make_shared<Cells>(maps, batch.images, model_.vision->tokens_a_tile, runner.plan());
      output = aggregators_.at(number).forward(*cells, runner);
    } else {
      const Tensor rows = batch.image_rows.index_select(0, cells->tokens);
      for (std::size_t block = 0;
           const std::size_t after : std::get<arch::DecoderInput>(input).after) {
        states.updates[after] = [&runner, &own = aggregators_.at(number), cells, rows,
                                 block = block++](const Hidden& hidden) {
          const Tensor sum = hidden.sum();
          return Hidden{
              sum.index_copy(0, rows, own.update(block, sum.index_select(0, rows), *cells, runner)),
              {}};
        };
      }
    }
    outputs.push_back(output);
  }
  return states;
}

}  // namespace hone::models
