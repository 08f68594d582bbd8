// Which worker can take which job.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "hone/v1/job.pb.h"

namespace hone::server {

// Why the worker cannot prepare the job, or run it on `device`; nothing if it can.
std::optional<std::string> why_not(const v1::Job& job, const v1::Worker& worker);
std::optional<std::string> why_not(const v1::Job& job, const v1::Worker& worker,
                                   const v1::Device& device);

// The ranks of one job all come from one pool: devices of one kind, whose workers can reach each
// other.
std::string pool_of(const v1::Worker& worker, const v1::Device& device);
// Of each pool, the devices that could be one of the job's ranks once they are free.
std::map<std::string, std::int64_t> count_by_pool(const v1::Job& job,
                                                  const std::vector<v1::Worker>& workers);

bool is_cpu(const v1::Device& device);
// Whether the job may take any kind of device, and leaves the CPUs alone as a GPU could run it.
bool waits_for_gpu(const v1::Job& job, const std::map<std::string, std::int64_t>& by_pool);

// The same for two claims only if the same jobs suit them.
std::string likeness_of(const v1::Worker& worker, const v1::Device* device);

// What its priority counts for against other users' jobs.
std::int64_t shared_priority(const v1::Job& job);

// The same for two jobs only if the answers above are, and neither needs a scorer. It is never
// empty.
std::string needs_of(const v1::Job& job);

// The text of Job.obstacle, for a job that waits.
std::string find_obstacle(const v1::Job& job, const std::vector<v1::Worker>& workers);

}  // namespace hone::server
