// The towers of Gemma 3 and 4. Each is added to a description of the text model beside it.
#pragma once

#include "arch/architecture.h"
#include "common/base/json.h"

namespace hone::arch {

void add_gemma3_tower(Fields& config, Architecture& model);
// A config without a `vision_config` has none of these two.
void add_gemma4_tower(Fields& config, Architecture& model);
void add_gemma4_unified_tower(Fields& config, Architecture& model);

}  // namespace hone::arch
