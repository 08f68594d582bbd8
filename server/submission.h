#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/blob_store.h"

namespace hone::server {

struct Submission {
  v1::Job job;
  // About settings that do nothing.
  std::vector<std::string> notices;
};

// Makes a job from what a client may set of `given`, and refuses it unless its settings and its
// inputs hold. `source` is the job that a generation names, if it does.
Submission check_submission(const v1::Job& given, const std::optional<v1::Job>& source,
                            const BlobStore& blobs);

}  // namespace hone::server
