#include "common/base/cache_entries.h"

#include <map>

#include "common/base/error.h"

namespace hone {

File use_entry(const fs::path& entry) {
  File in_use = File::for_reading(make_folder(entry));
  in_use.lock({}, File::Lock::kShared);
  fs::last_write_time(entry, fs::file_time_type::clock::now());
  return in_use;
}

std::int64_t free_entries(const std::vector<fs::path>& entries, std::int64_t bytes) {
  // Another process may remove one at any time.
  std::error_code gone;
  std::multimap<fs::file_time_type, fs::path> by_use;
  for (const fs::path& entry : entries) by_use.emplace(fs::last_write_time(entry, gone), entry);

  std::int64_t freed = 0;
  for (const auto& [time, entry] : by_use) {
    if (freed >= bytes) break;
    try {
      const File lock = File::for_reading(entry);
      if (!lock.try_lock()) continue;
      freed += size_on_disk(entry);
      fs::remove_all(entry);
    } catch (const Error& error) {
      if (error.code() != Code::kNotFound) throw;
    }
  }
  return freed;
}

}  // namespace hone
