// Deletes what is no longer needed. No blob goes that anything holds, and none during a backup. For
// one thread at a time.
#pragma once

#include <chrono>
#include <optional>

#include "server/ledger.h"

namespace hone::server {

// The blobs that have lost their last hold since the last call, and the uploads of ended leases.
void sweep_released(Ledger& ledger);

// Also what a crash left behind, uploads that have gone unused for a day, and the jobs that ended
// more than `keep_jobs` ago. It looks at every blob.
void sweep_all(Ledger& ledger, std::chrono::system_clock::time_point now,
               std::optional<Seconds> keep_jobs);

}  // namespace hone::server
