// The web page, and the calls that it makes. Unlike OpenAI's routes, these change with the page.
#pragma once

#include "server/http/route.h"

namespace hone::server::http {

std::vector<Route> asset_routes();
std::vector<Route> page_api_routes();
std::vector<Route> chart_routes();
// The key must outlive them.
std::vector<Route> download_routes(const SecretKey& key);

}  // namespace hone::server::http
