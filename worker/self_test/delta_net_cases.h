#pragma once

#include "worker/self_test/cases.h"

namespace hone::self_test {

Case delta_net_case();

}  // namespace hone::self_test
