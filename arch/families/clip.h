// CLIP's and SigLIP's vision towers.
#pragma once

#include "arch/families/config_fields.h"

namespace hone::arch {

struct VisionTower {
  // With all its blocks in use, and without a path.
  Stack stack;
  // Only the sizes of its tiles and `has_class_token` are set.
  Vision vision;
};

// From a `vision_config`. What follows the blocks is listed as unused.
VisionTower describe_clip_like(Fields& config);

// What a new LLaVA takes from a published tower.
struct PublishedTower {
  Json vision_config;
  const char* image_processor;
  bool has_class_token;
};

// From the config.json of a tower, or of the whole CLIP or SigLIP around it. Refuses any other.
PublishedTower read_published_tower(const Json& config);

}  // namespace hone::arch
