#pragma once

#include "worker/model/block_runner.h"

namespace hone::models {

// Runs a model's vision tower and its projector. The description and the modules must outlive it.
class ImageEncoder {
 public:
  ImageEncoder(const arch::Architecture& model, const Modules& modules);

  // The embeddings of the images' tokens, one image after another, in the compute dtype. Unless the
  // tower is trained, it reads only the images that have no features yet.
  Tensor embed(const std::vector<ImageInput>& images, bool trains_tower, BlockRunner& runner) const;

 private:
  Tensor embed_tiles(const Tensor& tiles, const Batch& batch) const;
  // From groups of tiles to their features, [tiles × features a tile, width]. A group's do not
  // depend on the other groups, even by rounding.
  ops::Tensors run_tower(const ops::Tensors& groups, BlockRunner& runner) const;
  Tensor read_together(const std::vector<ImageInput>& images, BlockRunner& runner) const;
  Tensor read_frozen(const std::vector<ImageInput>& images, BlockRunner& runner) const;
  Tensor with_newlines(const Tensor& projected, const std::vector<ImageInput>& images) const;

  const arch::Vision& vision_;

  std::size_t tower_unit_;
  const Linear* patches_;
  const ops::Weight* positions_;
  const ops::Weight* class_token_;
  std::optional<Norm> input_norm_;
  std::vector<Block> blocks_;

  std::size_t projector_unit_;
  std::vector<std::int64_t> tower_layers_;
  std::unique_ptr<Layer> projector_;
  const ops::Weight* newline_;
};

}  // namespace hone::models
