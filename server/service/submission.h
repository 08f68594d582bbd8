#pragma once

#include <optional>
#include <string>
#include <vector>

#include "server/base/secret_key.h"
#include "server/service/ancestors.h"
#include "server/store/job_table.h"

namespace hone::server {

struct Submission {
  JobRecord record;
  // About settings that do nothing.
  std::vector<std::string> notices;
};

// Makes a job from what a client may set of `given`, and refuses it unless its settings and the
// names of its inputs hold.
Submission check_submission(const v1::Job& given, const FindAncestor& find, const SecretKey& key);

}  // namespace hone::server
