#pragma once

#include "server/admin/admin.h"

namespace hone::server {

// Gives the target those of the blobs that it lacks, each checked against its hash. `references`
// has their sizes. After a break it goes on where it stopped.
BlobsCopied copy_blobs(const std::vector<std::string>& hashes, Store& references, Blobs& source,
                       Store& target_store, Blobs& target);

}  // namespace hone::server
