#pragma once

#include <mutex>
#include <optional>

#include "common/base/files.h"

namespace hone::agent {

// What a worker keeps between jobs, in its own folder. An entry is a folder: an uploaded model's
// file, a repository of the Hub, or a job's tokens. Safe to share between threads.
class Cache {
 public:
  explicit Cache(const fs::path& work_dir) : root_(work_dir / "cache") {}

  fs::path blob_entry(const std::string& sha256) const;
  fs::path token_cache() const { return root_ / "tokens"; }
  fs::path hash_cache() const { return root_ / "hashes"; }
  // A Hub cache for the jobs that bring this token, which may be empty, and no others.
  fs::path hub_cache_for(const std::string& token) const;

  // Creates the entry if it is missing, and keeps it for as long as the result lives. One that lies
  // elsewhere, as in the Hub cache that Python shares, is never removed anyway.
  std::optional<File> use(const fs::path& entry);
  // Removes the entries that were used longest ago, until all fit or the rest are in use.
  void trim(std::int64_t most_bytes);

 private:
  fs::path root_;
  std::mutex mutex_;
};

}  // namespace hone::agent
