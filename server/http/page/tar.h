#pragma once

#include "server/http/route.h"

namespace hone::server::http {

// The files as a tar archive with one folder. Each is opened when its turn comes.
Response tar_of(const std::string& folder, const Files& files,
                std::function<Chunks(const v1::File&)> open);

}  // namespace hone::server::http
