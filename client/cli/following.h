// Following a server's jobs to their end, and what the client does for them meanwhile.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "client/cli/commands.h"

namespace hone::cli {

// Prints a job's log to its end, and is its scorer meanwhile if there is a command. Throws unless
// it succeeds.
void see_through(const Options& options, const std::string& id,
                 const std::string& reward_command = "");

// Passes on the news of each job, with its place among them, until all have ended, and returns them
// as they then are. It prints their changes of state, their warnings and their evaluations.
std::vector<v1::Job> follow_all(
    const Options& options, const std::vector<std::string>& ids,
    const std::function<void(std::size_t, const v1::WatchJobResponse&)>& on_news);

// The same for one job, after a sequence number. It prints nothing.
v1::Job follow(const Options& options, const std::string& job, std::int64_t after_sequence,
               const std::function<void(const v1::WatchJobResponse&)>& on_news);

// For the trackers that only the Python client reaches.
void warn_of_idle_trackers(const v1::JobSpec& spec);

}  // namespace hone::cli
