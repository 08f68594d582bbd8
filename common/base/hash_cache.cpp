#include "common/base/hash_cache.h"

#include <fstream>

#include "common/base/hash.h"

namespace hone {
namespace {

// A disk can also spoil a file that nobody touches.
constexpr std::chrono::minutes kHashesLast{10};

bool has_expired(const fs::path& note) {
  std::error_code missing;
  const fs::file_time_type written = fs::last_write_time(note, missing);
  return missing || written < fs::file_time_type::clock::now() - kHashesLast;
}

}  // namespace

std::string HashCache::sha256_of(const fs::path& file, const std::stop_token& stop) const {
  constexpr std::int64_t kLeastRemembered = 16 << 20;
  if (folder_.empty() || File::for_reading(file).size() < kLeastRemembered)
    return sha256_of_file(file, stop);
  const fs::path note = folder_ / sha256(file_identity(file));
  std::string hash;
  if (!has_expired(note) && std::ifstream(note) >> hash && is_sha256(hash)) return hash;
  hash = sha256_of_file(file, stop);
  make_folder(folder_);
  std::ofstream(note) << hash;
  return hash;
}

void HashCache::drop_expired() const {
  for (const fs::path& note : list_folder(folder_)) {
    if (std::error_code gone; has_expired(note)) fs::remove(note, gone);
  }
}

}  // namespace hone
