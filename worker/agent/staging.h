#pragma once

#include <functional>

#include "hone/internal/task.pb.h"
#include "worker/agent/context.h"

namespace hone::agent {

struct Staged {
  internal::Task task;
  // They keep its models and its data set in the cache.
  std::vector<std::optional<File>> in_use;
};

// Brings all that a job reads to the local disk, from the server, the Hub or the model root, and
// describes it as a Task. Hub models are pinned in the task's summary, if they were not yet. `say`
// is given lines for the job's log.
Staged stage(const Context& context, const v1::ClaimJobResponse& claim,
             const rpc::Transfers& transfers, const fs::path& folder,
             const std::function<void(const std::string&)>& say, const std::stop_token& stop);

}  // namespace hone::agent
