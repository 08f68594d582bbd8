#pragma once

#include <map>

#include "worker/model/vision/connector.h"
#include "worker/model/vision/tower.h"

namespace hone::models {

// What a pass's images give its decoder.
struct ImageStates {
  // The embeddings of `Batch::image_rows`, in the compute dtype. Undefined without images.
  Tensor tokens;
  // What becomes of the residual stream after a block, by the block's number.
  std::map<std::size_t, std::function<Hidden(Hidden)>> updates;
};

// Runs the stacks of a model that read images. The description and the modules must outlive it.
class ImageEncoder {
 public:
  ImageEncoder(const arch::Architecture& model, const Modules& modules);

  // Unless the towers are trained, they read only the images that have no features yet. The batch
  // and the runner must outlive the result.
  ImageStates read(const Batch& batch, bool trains_towers, BlockRunner& runner) const;

 private:
  // For each tower, the features of all of the images.
  ops::Tensors read_towers(const std::vector<ImageInput>& images, bool trains,
                           BlockRunner& runner) const;

  const arch::Architecture& model_;
  std::vector<Tower> towers_;
  // By the numbers of their stacks.
  std::map<std::size_t, Projector> projectors_;
  std::map<std::size_t, Aggregator> aggregators_;
};

}  // namespace hone::models
