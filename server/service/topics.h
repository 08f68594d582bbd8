// What the bus tells of. A job's own topic is its id: each change of it, and of its scorer and
// chats.
#pragma once

#include "server/bus/bus.h"
#include "server/store/job_table.h"

namespace hone::server::topic {

// A job may now be able to start.
inline constexpr Bus::Topic kWaitingJobs = 0;
// A token has been made or revoked, or a worker has come or gone.
inline constexpr Bus::Topic kMembers = -1;
// The chats of that job have more pieces.
inline Bus::Topic answers(JobId job) { return -1 - job; }

}  // namespace hone::server::topic
