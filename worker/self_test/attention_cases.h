#pragma once

#include "worker/self_test/cases.h"

namespace hone::self_test {

// For any of attention's kernels.
Case attention_case(Kernel kernel);

}  // namespace hone::self_test
