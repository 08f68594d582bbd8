// What lies between the towers and the text. The description, which the stack is part of, and the
// modules must outlive each of these.
#pragma once

#include "worker/model/layers/block_runner.h"

namespace hone::models {

class Projector {
 public:
  Projector(const arch::Architecture& model, const arch::Stack& stack, const Modules& modules);

  // `x` is all of its source's output. If it has a newline, the result is the images' tokens.
  Tensor forward(const Tensor& x, const std::vector<ImageInput>& images, BlockRunner& runner) const;

 private:
  Tensor with_newlines(const Tensor& projected, const std::vector<ImageInput>& images) const;

  const arch::FeatureInput& input_;
  std::size_t unit_;
  // Its source has already left out the padding.
  bool reads_cells_;
  std::optional<Norm> before_;
  const Linear* first_;
  const Linear* second_ = nullptr;
  std::optional<Norm> after_;
  const ops::Weight* newline_;
};

// The cells of a pass's images that are not only padding, as an aggregator's blocks read them.
struct Cells {
  // `maps` has the projected features of each tower, cell by cell, and an image has `count` cells.
  Cells(const ops::Tensors& maps, const std::vector<ImageInput>& images, std::int64_t count,
        const ops::KernelPlan& plan);

  Slots slots;
  std::shared_ptr<const Batch> batch;
  // Their places among the images' tokens.
  Tensor tokens;
};

class Aggregator {
 public:
  Aggregator(const arch::Architecture& model, const arch::Stack& stack, const Modules& modules);

  // From the query, through all of its blocks.
  Tensor forward(Cells& cells, BlockRunner& runner) const;
  // Through one of them.
  Tensor update(std::size_t block, const Tensor& states, Cells& cells, BlockRunner& runner) const;

 private:
  std::size_t unit_;
  const ops::Weight* query_ = nullptr;
  std::vector<Block> blocks_;
};

}  // namespace hone::models
