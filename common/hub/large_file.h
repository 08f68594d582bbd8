// Sends a file to where the Hub's Git LFS says, whole or in parts.
#pragma once

#include <stop_token>

#include "common/base/files.h"
#include "common/base/json.h"

namespace hone::hub {

// `action` is the `upload` of the batch call's answer. The parts that have arrived are noted in
// `record`, and a later call sends only the others, for as long as the noted URLs are honoured.
void send_large_file(const fs::path& file, const std::string& sha256, const Json& action,
                     const fs::path& record, const std::stop_token& stop);

// Those of every call of Git LFS.
inline std::vector<std::string> lfs_headers() {
  return {"Accept: application/vnd.git-lfs+json", "Content-Type: application/vnd.git-lfs+json"};
}

}  // namespace hone::hub
