#include "worker/agent/cache.h"

#include <spdlog/spdlog.h>

#include "common/base/cache_entries.h"
#include "common/base/error.h"
#include "common/base/hash.h"
#include "common/base/hash_cache.h"
#include "common/base/text.h"

namespace hone::agent {

fs::path Cache::blob_entry(const std::string& sha256) const {
  if (!is_sha256(sha256)) refuse("'{}' is not a SHA-256", sha256);
  return root_ / "blobs" / sha256;
}

fs::path Cache::hub_cache_for(const std::string& token) const {
  return root_ / "hub" / sha256(token);
}

std::optional<File> Cache::use(const fs::path& entry) {
  if (!is_within(entry, root_)) return std::nullopt;
  const std::lock_guard lock(mutex_);
  return use_entry(entry);
}

void Cache::trim(std::int64_t most_bytes) {
  const std::lock_guard lock(mutex_);
  HashCache(hash_cache()).drop_expired();
  std::vector<fs::path> entries = list_folder(root_ / "blobs");
  for (const fs::path& hub_cache : list_folder(root_ / "hub")) {
    for (const fs::path& entry : list_folder(hub_cache)) {
      if (!entry.filename().string().starts_with('.')) entries.push_back(entry);
    }
  }
  for (const fs::path& entry : list_folder(token_cache())) entries.push_back(entry);
  const std::int64_t freed = free_entries(entries, size_on_disk(root_) - most_bytes);
  if (freed > 0) spdlog::info("freed {} of the cache", format_bytes(freed));
}

}  // namespace hone::agent
