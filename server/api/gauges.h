// The metrics that are read anew at each scrape.
#pragma once

#include <prometheus/registry.h>

#include "server/ledger.h"

namespace hone::server {

void show_gauge(prometheus::Registry& registry, const std::string& name, const std::string& help,
                const std::map<std::string, std::string>& labels, double value);

void show_queue(Ledger& ledger, prometheus::Registry& registry);
void show_workers(Ledger& ledger, prometheus::Registry& registry);
void show_storage(Ledger& ledger, prometheus::Registry& registry);

}  // namespace hone::server
