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

}  // namespace hone::arch
