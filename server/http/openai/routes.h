// OpenAI's API, as the types of the `openai` package define it.
#pragma once

#include "server/http/route.h"

namespace hone::server::http {

std::vector<Route> file_routes();
std::vector<Route> fine_tuning_routes();
std::vector<Route> model_routes();
std::vector<Route> chat_routes();

}  // namespace hone::server::http
