// What a Cambrian's config.json says of its towers.
#pragma once

#include "arch/layers/vision.h"
#include "common/base/json.h"

namespace hone::arch {

inline constexpr const char* kTowerNamesKey = "mm_vision_tower_aux_list";

// One of those names. It may end in `-resN`, and a ConvNeXt's in `-multi-stage`.
struct TowerName {
  explicit TowerName(const std::string& name);

  // The Hub id or the folder that has it.
  std::string source;
  // 0 for the tower's own.
  std::int64_t resolution = 0;
  // A ConvNeXt gives only its last stage.
  bool takes_last_stage = false;
};

// A published config only names its towers. This is what the family needs to know of one, as an
// item of kTowerConfigsKey, from the tower's config.json and the settings of its image processor.
Json describe_cambrian_tower(const Json& config, const Json& image_settings);

}  // namespace hone::arch
