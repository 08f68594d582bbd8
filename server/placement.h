// Which worker can take which job.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "hone/v1/job.pb.h"

namespace hone::server {

// Why the worker cannot prepare the job, or run it on `device`; nothing if it can.
std::optional<std::string> why_not(const v1::Job& job, const v1::Worker& worker);
std::optional<std::string> why_not(const v1::Job& job, const v1::Worker& worker,
                                   const v1::Device& device);

// The same for two jobs only if the answers above are. It is never empty.
std::string needs_of(const v1::Job& job);

// The text of Job.obstacle, for a job that waits.
std::string find_obstacle(const v1::Job& job, const std::vector<v1::Worker>& workers);

}  // namespace hone::server
