// The cases of a mixture of experts.
#pragma once

#include "worker/self_test/cases.h"

namespace hone::self_test {

Case routing_case();
Case mxfp4_case();
Case experts_case();

}  // namespace hone::self_test
