// The database's format, and the way to it from each earlier one. docs/formats.md describes it.
#pragma once

#include "server/store/store.h"

namespace hone::server {

// Refuses a data folder that has blobs and has lost its database, before anything is written to it.
void require_database_for_blobs(const fs::path& folder);

// Creates the tables, or brings them up to date in one transaction. Refuses a newer format.
void upgrade_format(Tables& tables, const SecretKey& key);
// For a connection that only reads. Refuses a format that it cannot read without an upgrade.
void require_readable_format(Database& database);

}  // namespace hone::server
