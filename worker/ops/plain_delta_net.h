// The twin of `delta_net`: ATen's operators alone, in fp32.
#pragma once

#include "worker/ops/delta_net.h"

namespace hone::ops {

// Both tensors of `state` must be defined. They are replaced, and not written to.
Tensor plain_delta_net(const Tensor& projected, const DeltaNet& layer,
                       const std::vector<std::int64_t>& lengths, RecurrentState& state);

}  // namespace hone::ops
