// A data folder's database, and the way to its format from each earlier one.
#pragma once

#include "server/base/secret_key.h"
#include "server/sql/sqlite.h"
#include "server/store/store.h"

namespace hone::server {

// Whether the file is there, and has had its tables made. It is left as it is.
bool holds_database(const fs::path& file);

// Creates the tables, or brings them up to date in one transaction. Refuses a newer format.
void upgrade_format(Sqlite& database, Tables& tables, const SecretKey& key);

// For a connection that only reads. Refuses a format that it cannot read without an upgrade.
void require_readable_format(Sqlite& database);

}  // namespace hone::server
