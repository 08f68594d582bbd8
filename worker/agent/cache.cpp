#include "worker/agent/cache.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "common/error.h"
#include "common/hash.h"
#include "common/text.h"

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
  File in_use = File::for_reading(make_folder(entry));
  in_use.lock({}, File::Lock::kShared);
  fs::last_write_time(entry, fs::file_time_type::clock::now());
  return in_use;
}

void Cache::trim(std::int64_t most_bytes) {
  const std::lock_guard lock(mutex_);
  std::vector<fs::path> entries = list_folder(root_ / "blobs");
  for (const fs::path& hub_cache : list_folder(root_ / "hub")) {
    for (const fs::path& entry : list_folder(hub_cache)) {
      if (!entry.filename().string().starts_with('.')) entries.push_back(entry);
    }
  }
  std::ranges::sort(entries, {}, [](const fs::path& entry) { return fs::last_write_time(entry); });

  std::int64_t total = size_on_disk(root_);
  for (const fs::path& entry : entries) {
    if (total <= most_bytes) return;
    if (!File::for_reading(entry).try_lock()) continue;
    const std::int64_t size = size_on_disk(entry);
    fs::remove_all(entry);
    total -= size;
    spdlog::info("freed {} of the cache", format_bytes(size));
  }
}

}  // namespace hone::agent
