#pragma once

#include <optional>

#include "worker/agent/context.h"

namespace hone::agent {

// Takes jobs, one for each device and one to prepare, until `stop`, or until it has had none for
// `idle_seconds`. Meanwhile it shows the server that it is there. Throws if the server turns its
// token away.
void run_claim_loop(const Context& context, std::optional<double> idle_seconds,
                    const std::stop_token& stop);

}  // namespace hone::agent
