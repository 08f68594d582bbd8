#pragma once

#include "worker/self_test/cases.h"

namespace hone::self_test {

Case thin_products_case();
Case paged_attention_case();
Case sampling_case();
Case divergence_case();

}  // namespace hone::self_test
