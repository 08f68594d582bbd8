#pragma once

#include <stop_token>
#include <string>

#include "common/base/files.h"

namespace hone {

// The hashes of large files, each remembered for some minutes unless its file is touched, so that
// a job's preparation, its attempt and the next job read it once. Processes may share the folder.
class HashCache {
 public:
  // With an empty path it remembers nothing.
  explicit HashCache(fs::path folder) : folder_(std::move(folder)) {}

  std::string sha256_of(const fs::path& file, const std::stop_token& stop = {}) const;
  void drop_expired() const;

 private:
  fs::path folder_;
};

}  // namespace hone
