// What an audit asks of the tables themselves. A database of format 2 can answer all of it.
#pragma once

#include "server/store/store.h"

namespace hone::server {

// A line for each fault that is not one job's.
std::vector<std::string> check_tables(Tables& tables);

bool columns_agree(Tables& tables, const JobRecord& record);
// Damaged ones too.
std::int64_t count_checkpoints(Tables& tables, JobId job);
// Its parts, each with a hash.
std::set<std::pair<std::string, std::string>> references_of(Tables& tables, JobId job);

}  // namespace hone::server
