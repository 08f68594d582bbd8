#pragma once

#include "server/store/store.h"

namespace hone::server {

// In a write, makes the tables if they are missing; of servers that start together, one does.
// Refuses another format.
void prepare_schema(Tables& tables);

}  // namespace hone::server
