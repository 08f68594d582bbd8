// The keys for models that see images.
#pragma once

#include <string>
#include <vector>

#include "common/base/error.h"
#include "hone/v1/job.pb.h"

namespace hone::spec {

// A part of `resolve`. After it, `freeze_vision_tower` alone says whether towers are trained.
void resolve_images(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices);

// Those of the keys that are set: of the ones that only a Cambrian takes, and of all that need
// images.
std::vector<std::string> cambrian_keys_in(const v1::JobSpec& spec);
std::vector<std::string> image_keys_in(const v1::JobSpec& spec);

}  // namespace hone::spec
