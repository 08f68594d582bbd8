// The metrics that are read anew at each scrape.
#pragma once

#include <prometheus/registry.h>

#include "server/service/server_state.h"

namespace hone::server {

void show_gauge(prometheus::Registry& registry, const std::string& name, const std::string& help,
                const std::map<std::string, std::string>& labels, double value);

void show_server(ServerState& server, prometheus::Registry& registry);
void show_workers(ServerState& server, prometheus::Registry& registry);
// It needs the database.
void show_stored(ServerState& server, prometheus::Registry& registry);

}  // namespace hone::server
