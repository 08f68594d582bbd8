#pragma once

#include <functional>

#include "client/cli/commands.h"
#include "client/local_inputs.h"

namespace hone::cli {

// Runs one job to its end on a server and a worker of its own, through the calls that a remote
// client makes. They keep their files under `scratch`, cannot be reached by other users, and end
// with this call or with this process. `on_end` gets the job while its files can still be
// downloaded. On `options.stop` the job is paused, which saves it, and Code::kCancelled is thrown
// once `on_news` has seen that.
void run_privately(
    v1::Job job, const std::vector<client::LocalInput>& inputs, const fs::path& scratch,
    const Options& options,
    const std::function<void(const client::Client&, const v1::WatchJobResponse&)>& on_news,
    const std::function<void(const client::Client&, const v1::Job&)>& on_end);

}  // namespace hone::cli
