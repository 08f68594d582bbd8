#include "worker/model/vision/connector.h"

#include "arch/modules.h"
#include "worker/ops/transfer.h"

namespace hone::models {
namespace {

constexpr std::int32_t kNewline = arch::ImageLayout::kNewline;

// For each feature of one cell of a map, 1 if it shows only padding. A cell that has nothing else
// hides none.
void add_padding_of_cell(arch::ImageSize image, std::int64_t cell, std::int64_t cells_a_side,
                         std::int64_t side, std::vector<std::int32_t>& hidden) {
  const std::int64_t whole = cells_a_side * side;
  const auto [top, left] = arch::margins_of(image, whole);
  for (std::int64_t index = 0; index < side * side; ++index) {
    const std::int64_t y = cell / cells_a_side * side + index / side;
    const std::int64_t x = cell % cells_a_side * side + index % side;
    hidden.push_back(y < top || y >= whole - top || x < left || x >= whole - left ? 1 : 0);
  }
  const auto own = std::span(hidden).last(side * side);
  if (std::ranges::count(own, 0) == 0) std::ranges::fill(own, 0);
}

// The gradient of a row that is taken many times is a sum, which half precision would not hold.
Tensor repeated_rows(const Tensor& rows, const Tensor& numbers) {
  return rows.to(at::kFloat).index_select(0, numbers).to(rows.scalar_type());
}

}  // namespace

Projector::Projector(const arch::Architecture& model, const arch::Stack& stack,
                     const Modules& modules)
    : input_(std::get<arch::FeatureInput>(stack.input)),
      unit_(arch::units_of(model, stack).input),
      reads_cells_(model.stacks[input_.source].role == arch::Role::kAggregator) {
  const Scope scope{modules, stack.path};
  before_ = scope.norm(input_.before);
  first_ = &scope.linear(input_.first);
  if (input_.second) second_ = &scope.linear(*input_.second);
  after_ = scope.norm(input_.after);
  newline_ = Scope{modules}.tensor(input_.newline);
}

Tensor Projector::forward(const Tensor& x, const std::vector<ImageInput>& images,
                          BlockRunner& runner) const {
  return runner.run(unit_, [&] {
    const Batch batch{.plan = runner.plan()};
    Tensor states = input_.columns ? x.slice(1, input_.columns->first, input_.columns->second) : x;
    if (before_) states = before_->forward(states.reshape({-1, input_.before->width}), batch);
    states = first_->forward(states.reshape({-1, input_.first.inputs}), batch);
    if (second_) states = second_->forward(activate(states, input_.activation), batch);
    if (after_) states = after_->forward(states, batch);
    return newline_ ? with_newlines(states, images) : states;
  });
}

// It also leaves out the features of padding.
Tensor Projector::with_newlines(const Tensor& projected,
                                const std::vector<ImageInput>& images) const {
  std::vector<std::int32_t> rows;
  std::int64_t cell = 0;
  for (std::int64_t first = 0; const ImageInput& image : images) {
    for (const std::int32_t row : image.layout.token_rows)
      rows.push_back(static_cast<std::int32_t>(row == kNewline ? projected.size(0)
                                               : reads_cells_  ? cell++
                                                               : first + row));
    first += image.layout.tiles * input_.rows_a_tile;
  }
  return repeated_rows(at::cat({projected, ops::tracked(*newline_)}),
                       ops::send_together({rows}, projected.device()).front());
}

Cells::Cells(const ops::Tensors& maps, const std::vector<ImageInput>& images, std::int64_t count,
             const ops::KernelPlan& plan) {
  const std::int64_t all = count * std::ssize(images);
  std::vector<std::int32_t> kept;
  std::vector<std::int32_t> owners;
  std::vector<std::int32_t> places;
  std::vector<std::int32_t> hidden;
  std::int32_t place = 0;
  for (std::int32_t number = 0; const ImageInput& image : images) {
    for (const std::int32_t cell : image.layout.token_rows) {
      ++place;
      if (cell == kNewline) continue;
      kept.push_back(static_cast<std::int32_t>(number * count + cell));
      owners.push_back(number);
      places.push_back(place - 1);
      for (const Tensor& map : maps)
        add_padding_of_cell(image.layout.image, cell, *arch::side_of(count),
                            *arch::side_of(map.size(0) / all), hidden);
    }
    ++number;
  }
  const ops::Tensors sent =
      ops::send_together({kept, owners, places, hidden}, maps.front().device());
  const std::int64_t width = maps.front().size(1);
  for (std::size_t index = 0; const Tensor& map : maps)
    slots[{Slot::Kind::kCellFeatures, index++}] =
        map.reshape({all, -1}).index_select(0, sent[0]).view({-1, width});
  const Tensor means =
      maps.front().unflatten(0, {std::ssize(images), -1}).mean(1, false, at::kFloat);
  slots[{Slot::Kind::kImageContext}] =
      means.index_select(0, sent[1]).to(maps.front().scalar_type());
  tokens = sent[2];
  // Its exponential is 0.
  constexpr double kUnseen = -1e30;
  batch = std::make_shared<Batch>(Batch{
      .cell_mask = sent[3].view({std::ssize(kept), -1}).to(at::kFloat) * kUnseen, .plan = plan});
}

Aggregator::Aggregator(const arch::Architecture& model, const arch::Stack& stack,
                       const Modules& modules)
    : unit_(arch::units_of(model, stack).input), blocks_(make_blocks(model, stack, modules)) {
  if (const auto* input = std::get_if<arch::QueryInput>(&stack.input))
    query_ = Scope{modules}.tensor(input->query);
}

Tensor Aggregator::forward(Cells& cells, BlockRunner& runner) const {
  Tensor states = runner.run(
      unit_, [&] { return repeated_rows(ops::tracked(*query_), at::zeros_like(cells.tokens)); });
  for (std::size_t block = 0; block < blocks_.size(); ++block)
    states = update(block, states, cells, runner);
  return states;
}

Tensor Aggregator::update(std::size_t block, const Tensor& states, Cells& cells,
                          BlockRunner& runner) const {
  return runner.run(blocks_[block], {states, {}}, cells.slots, cells.batch).sum();
}

}  // namespace hone::models
