#pragma once

#include <functional>

#include "client/cli/commands.h"

namespace hone::cli {

// Runs a generation, an export or a check: on a server's worker if it names another job, and
// otherwise here, with its files under `scratch`. It prints the job's messages, and throws unless
// the job succeeds.
void run_model_job(const Options& options, v1::Job job, const fs::path& scratch,
                   const std::function<void(const v1::Event&)>& on_event,
                   const std::function<void(const client::Client&, const v1::Job&)>& on_success);

// The same for a job whose result is one file of that name, which becomes --output. Returns the job
// as it ended.
v1::Job run_job_for_file(const Options& options, const v1::Job& job, const std::string& name);

}  // namespace hone::cli
