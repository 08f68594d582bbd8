#pragma once

#include "server/service/engines.h"

namespace hone::bench {

// Fills a service that no server runs yet up to that many jobs, of ten users. Half have ended. The
// others wait at a high priority for twenty kinds of worker that are not there, so every claim must
// get past them.
void store_jobs(const server::Location& location, std::int64_t count);

}  // namespace hone::bench
