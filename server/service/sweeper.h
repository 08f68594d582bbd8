// Deletes what is no longer needed. A blob goes only when the database says that it has lost its
// last reference, and none during a backup. For one thread of each server.
#pragma once

#include <chrono>
#include <optional>

#include "server/service/server_state.h"

namespace hone::server {

// Those blobs, and the uploads of ended leases. It also takes damaged jobs out of the queue, and
// keeps the stored names of workers up to date.
void sweep_released(ServerState& server);

// Also uploads that have gone unused for a day, files that have expired, and the jobs that ended
// more than `keep_jobs` ago.
void sweep_all(ServerState& server, std::chrono::system_clock::time_point now,
               std::optional<Seconds> keep_jobs);

// Logs the blobs that the store knows nothing of. Not beside a sweep.
void warn_of_unknown_blobs(Store& store, Blobs& blobs);

}  // namespace hone::server
