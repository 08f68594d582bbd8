// The database's format, and the way to it from each earlier one. docs/formats.md describes it.
#pragma once

#include "server/storage/store.h"

namespace hone::server {

// Creates the tables, or brings them up to date in one transaction. Refuses a newer format.
void upgrade_format(Tables& tables);
// Refuses any format but the present one.
void require_present_format(Database& database);

}  // namespace hone::server
