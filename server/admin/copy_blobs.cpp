#include "server/admin/copy_blobs.h"

#include "common/base/at_once.h"
#include "common/base/error.h"

namespace hone::server {
namespace {

// What an earlier try left may be what is damaged, and the first failure discards that.
bool copy_blob(const std::string& hash, std::int64_t size, Blobs& source, Blobs& target) {
  const auto lock = target.lock(hash);
  for (int tries = 0; tries < 2; ++tries) try {
      upload_all(
          target, {"", "", hash}, size,
          [&](std::int64_t offset) { return source.open(hash, offset); }, [](Tables&) {});
      return true;
    } catch (const Error& error) {
      if (error.code() != Code::kDataLoss) throw;
    }
  return false;
}

}  // namespace

BlobsCopied copy_blobs(const std::vector<std::string>& hashes, Store& references, Blobs& source,
                       Store& target_store, Blobs& target) {
  BlobsCopied copied;
  std::mutex mutex;
  for_each_at_once(std::ssize(hashes), 4, [&](std::int64_t at) {
    const std::string& hash = hashes[at];
    const auto size =
        references.read([&](Tables& tables) { return tables.references.size_of(hash); });
    if (!size ||
        size == target_store.read([&](Tables& tables) { return target.size_of(tables, hash); }))
      return;
    const bool is_copied = copy_blob(hash, *size, source, target);
    const std::lock_guard lock(mutex);
    if (!is_copied) return copied.lost.push_back(hash);
    ++copied.files;
    copied.bytes += *size;
  });
  std::ranges::sort(copied.lost);
  return copied;
}

}  // namespace hone::server
