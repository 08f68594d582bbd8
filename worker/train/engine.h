#pragma once

#include "worker/parallel/sharding.h"
#include "worker/train/image_feed.h"

namespace hone::train {

// What it takes to send examples through a model.
struct Engine {
  const models::Model& model;
  parallel::Sharding& sharding;
  ImageFeed& images;

  const parallel::Ranks& ranks() const { return sharding.ranks(); }
};

}  // namespace hone::train
