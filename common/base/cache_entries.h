// Caches on disk whose entries are folders, and which threads and processes may share.
#pragma once

#include "common/base/files.h"

namespace hone {

// Creates the entry if it is missing, and keeps it for as long as the result lives.
File use_entry(const fs::path& entry);

// Removes the entries that were used longest ago and are not in use, until `bytes` are freed.
// Returns how many were.
std::int64_t free_entries(const std::vector<fs::path>& entries, std::int64_t bytes);

}  // namespace hone
