#include "server/blobs/blob_store.h"

#include <spdlog/spdlog.h>

#include "common/base/error.h"
#include "common/base/hash.h"

namespace hone::server {
namespace {

constexpr const char* kUploads = "partial";

std::string checked(const std::string& sha256) {
  if (!is_sha256(sha256)) refuse("'{}' is not a SHA-256 in lower-case hexadecimal", sha256);
  return sha256;
}

}  // namespace

BlobStore::BlobStore(const fs::path& data_folder)
    : root_(make_durable_folder(data_folder / "blobs")) {}

fs::path BlobStore::path_of(const std::string& sha256) const { return root_ / checked(sha256); }

fs::path BlobStore::folder_of(const std::string& user) const {
  return root_ / kUploads / sha256(user).substr(0, 16);
}

fs::path BlobStore::path_of(const Upload& upload) const {
  return folder_of(upload.user) / checked_relative(checked(upload.sha256) + upload.lease_id);
}

std::optional<std::int64_t> BlobStore::size_of(const std::string& sha256) const {
  std::error_code missing;
  const auto size = static_cast<std::int64_t>(fs::file_size(path_of(sha256), missing));
  return missing ? std::nullopt : std::optional(size);
}

std::vector<std::string> BlobStore::list() const {
  std::vector<std::string> hashes;
  for (const fs::path& entry : list_folder(root_)) {
    if (is_sha256(entry.filename().string())) hashes.push_back(entry.filename());
  }
  return hashes;
}

std::unique_lock<std::mutex> BlobStore::lock(const std::string& sha256) {
  return std::unique_lock(mutexes_[std::hash<std::string>()(sha256) % mutexes_.size()]);
}

std::int64_t BlobStore::received_bytes(const Upload& upload) const {
  return size_on_disk(path_of(upload));
}

std::int64_t BlobStore::received_bytes(const std::string& user) const {
  return size_on_disk(folder_of(user));
}

bool BlobStore::write(const Upload& upload, std::int64_t size, std::int64_t offset,
                      std::string_view bytes, const std::function<void()>& on_verified) {
  const File partial = File::for_writing(path_of(upload));
  if (offset > partial.size()) {
    fail(Code::kFailedPrecondition, "a chunk starts at {}, but only {} bytes have been received",
         offset, partial.size());
  }
  partial.write(offset, bytes);
  if (partial.size() < size) return false;

  if (partial.size() > size || sha256_of_file(partial.path()) != upload.sha256) {
    fs::remove(partial.path());
    fail(Code::kDataLoss, "the uploaded bytes do not have the hash {}", upload.sha256);
  }
  on_verified();
  rename_durably(partial.path(), path_of(upload.sha256));
  return true;
}

// Under a name like an upload's, what a crash leaves goes as those do.
BlobStore::Draft::Draft(const BlobStore& store, const std::string& user)
    : file_(File::for_writing(store.path_of({user, "", random_id() + random_id()}))) {}

BlobStore::Draft::~Draft() {
  std::error_code adopted;
  fs::remove(file_.path(), adopted);
}

void BlobStore::Draft::append(std::string_view bytes) {
  file_.write(size_, bytes);
  hash_.add(bytes);
  size_ += std::ssize(bytes);
}

void BlobStore::adopt(const Draft& draft, const std::string& sha256) {
  rename_durably(draft.file_.path(), path_of(sha256));
}

void BlobStore::remove(const std::string& sha256) { fs::remove(path_of(sha256)); }

void BlobStore::set_aside_if_damaged(const std::string& sha256) {
  if (!size_of(sha256) || sha256_of_file(path_of(sha256)) == sha256) return;
  const fs::path aside = root_ / "damaged" / sha256;
  rename_durably(path_of(sha256), aside);
  spdlog::error("{} is damaged, and has been moved to {}", path_of(sha256).string(),
                aside.string());
}

void BlobStore::drop_uploads(fs::file_time_type before,
                             const std::function<bool(const std::string&)>& is_leased) {
  constexpr std::size_t kHashDigits = 64;
  for (const fs::path& folder : list_folder(root_ / kUploads)) {
    if (fs::is_regular_file(folder)) fs::remove(folder);
    for (const fs::path& file : list_folder(folder)) {
      const std::string name = file.filename();
      const std::string lease_id = name.substr(std::min(kHashDigits, name.size()));
      std::error_code finished;
      const bool is_stale = fs::last_write_time(file, finished) < before;
      if (finished || (!is_stale && (lease_id.empty() || is_leased(lease_id)))) continue;
      const auto guard = lock(name.substr(0, kHashDigits));
      fs::remove(file);
    }
  }
}

}  // namespace hone::server
