// The dropouts of a description, taken together.
#pragma once

#include "arch/architecture.h"

namespace hone::arch {

bool has_dropout(Architecture model);
Architecture without_dropout(Architecture model);

}  // namespace hone::arch
