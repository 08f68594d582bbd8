#pragma once

#include <optional>

#include "worker/agent/context.h"

namespace hone::agent {

// Does the work of one lease, a preparation or an attempt on `device`, in a child process, and
// tells the server how it ended. On `stop` the job saves, and is handed back. Nothing that the job
// does throws here.
// Returns false if it crashed before its first step, which may be this machine's fault.
bool carry_out(const Context& context, const v1::ClaimJobResponse& claim,
               const std::optional<v1::Device>& device, const std::stop_token& stop);

}  // namespace hone::agent
