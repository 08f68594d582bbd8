#pragma once

#include "worker/model/block_runner.h"

namespace hone::models {

// CLIP's or SigLIP's vision tower, as far as its features need it.
class Tower {
 public:
  // It takes `first_unit` for its embeddings, and the next ones for its blocks.
  Tower(const arch::Vision& vision, const Scope& scope, std::size_t first_unit);

  // From groups of tiles to their features, [tiles × features a tile, width]. A group's do not
  // depend on the other groups, even by rounding.
  ops::Tensors read(const ops::Tensors& groups, BlockRunner& runner) const;

 private:
  Tensor embed(const Tensor& tiles, const Batch& batch) const;

  arch::Vision vision_;
  const Linear* patches_;
  Embedding positions_;
  // Only CLIP's.
  const ops::Weight* opening_ = nullptr;
  std::optional<Norm> embedding_norm_;
  std::vector<Block> blocks_;
};

}  // namespace hone::models
