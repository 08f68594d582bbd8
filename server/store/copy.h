#pragma once

#include "server/store/store.h"

namespace hone::server {

// Whether it has no job, no file and no token.
bool is_empty(Tables& tables);

// In SQLite: those that PostgreSQL's indexes could not take.
std::vector<JobId> jobs_with_long_keys(Tables& tables);

// Copies all that users have stored into empty tables, of either engine. It leaves out where the
// blobs lie, and what Store::note writes.
void copy_tables(Tables& from, Tables& to);

}  // namespace hone::server
