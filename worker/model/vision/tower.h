#pragma once

#include "arch/modules.h"
#include "worker/model/layers/block_runner.h"
#include "worker/model/layers/rope_tables.h"

namespace hone::models {

// Runs a vision tower. The description, which the stack is part of, and the modules must outlive
// it.
class Tower {
 public:
  Tower(const arch::Architecture& model, const arch::Stack& stack, const Modules& modules);

  // A group is some tensors of tiles, [tiles, height, width, 3], which go through each block
  // together. The result has the features of each of those tensors, group after group, as [rows,
  // width]. A group's do not depend on the other groups, even by rounding.
  ops::Tensors read(const std::vector<ops::Tensors>& groups, BlockRunner& runner) const;

 private:
  // One group on its way.
  struct Reading {
    // Neighbours of one size are joined.
    ops::Tensors tiles;
    std::shared_ptr<Batch> batch;
    // If the patches are in the order of their windows, the way there and back.
    Tensor to_windows;
    Tensor from_windows;
    Hidden hidden;
    // The states after each of TowerOutput::layers.
    ops::Tensors taken;
  };

  arch::ImageSize grid_of(const Tensor& tiles) const;
  Reading lay_out(const ops::Tensors& group, const ops::KernelPlan& plan) const;
  Tensor patches_of(const Tensor& tiles) const;
  Tensor positions_for(arch::ImageSize grid) const;
  Tensor embed(const Reading& reading) const;
  // [tiles, rows, width] for each of its tensors of tiles.
  ops::Tensors features_of(const Reading& reading) const;
  Tensor finished(const Tensor& cells) const;

  const arch::Stack& stack_;
  const arch::PatchInput& input_;
  arch::StackUnits units_;
  const Linear* patches_;
  std::optional<Norm> pixel_norm_;
  std::optional<Norm> patch_norm_;
  const ops::Weight* positions_ = nullptr;
  const ops::Weight* class_token_;
  std::optional<Norm> input_norm_;
  std::vector<Block> blocks_;
  RopeTables ropes_;
  std::optional<Norm> final_norm_;
  const ops::Weight* standard_bias_ = nullptr;
  const ops::Weight* standard_scale_ = nullptr;
};

}  // namespace hone::models
