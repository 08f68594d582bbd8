#pragma once

#include <functional>

#include "hone/internal/task.pb.h"
#include "worker/agent/context.h"

namespace hone::agent {

struct Staged {
  internal::Task task;
  // They keep its models in the cache.
  std::vector<std::optional<File>> in_use;
};

// Brings the files that a job has on the server to the local disk, and describes it as a Task. It
// reads none of them: a child process finds the rest. `warn` is given lines for the job's log.
Staged stage(const Context& context, const v1::ClaimJobResponse& claim,
             const rpc::Transfers& transfers, const fs::path& folder,
             const std::function<void(const std::string&)>& warn, const std::stop_token& stop);

}  // namespace hone::agent
