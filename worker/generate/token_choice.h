// From rows of logits to the tokens that searches go on with.
#pragma once

#include "worker/generate/search.h"

namespace hone::train {

// The candidates of each search, from a row of logits for each of its beams. The logits may be
// overwritten. It waits for the device.
std::vector<std::vector<Candidate>> choose_tokens(const ops::KernelPlan& plan,
                                                  const at::Tensor& logits,
                                                  const std::vector<Search*>& searches);

}  // namespace hone::train
