#pragma once

#include "worker/engine/image_feed.h"
#include "worker/parallel/sharding.h"

namespace hone::train {

using at::Tensor;
using data::Examples;

// What it takes to send examples through a model.
struct Engine {
  const models::Model& model;
  parallel::Sharding& sharding;
  ImageFeed& images;

  const parallel::Ranks& ranks() const { return sharding.ranks(); }
};

}  // namespace hone::train
