#include "server/blob_store.h"

#include "common/error.h"
#include "common/hash.h"

namespace hone::server {
namespace {

std::string checked(const std::string& sha256) {
  if (!is_sha256(sha256)) refuse("'{}' is not a SHA-256 in lower-case hexadecimal", sha256);
  return sha256;
}

// -1 if there is no such file.
std::int64_t size_of(const fs::path& path) {
  std::error_code missing;
  return static_cast<std::int64_t>(fs::file_size(path, missing));
}

}  // namespace

BlobStore::BlobStore(fs::path root) : root_(std::move(root)) { make_folder(root_ / "partial"); }

fs::path BlobStore::path_of(const std::string& sha256) const { return root_ / checked(sha256); }

fs::path BlobStore::partial_path_of(const std::string& sha256) const {
  return root_ / "partial" / checked(sha256);
}

std::mutex& BlobStore::mutex_of(const std::string& sha256) {
  return mutexes_[std::hash<std::string>()(sha256) % mutexes_.size()];
}

BlobStore::Status BlobStore::status(const std::string& sha256) {
  const std::lock_guard lock(mutex_of(sha256));
  if (const std::int64_t size = size_of(path_of(sha256)); size >= 0) return {size, true};
  return {std::max<std::int64_t>(size_of(partial_path_of(sha256)), 0), false};
}

BlobStore::Status BlobStore::write(const std::string& sha256, std::int64_t size,
                                   std::int64_t offset, std::string_view bytes) {
  const std::lock_guard lock(mutex_of(sha256));
  if (const std::int64_t whole = size_of(path_of(sha256)); whole >= 0) return {whole, true};
  if (offset < 0 || size < 0 || offset > size - std::ssize(bytes)) {
    refuse("{} bytes at {} do not lie within a blob of {}", bytes.size(), offset, size);
  }
  const File partial = File::for_writing(partial_path_of(sha256));
  if (offset > partial.size()) {
    fail(Code::kFailedPrecondition, "a chunk starts at {}, but only {} bytes have been received",
         offset, partial.size());
  }
  partial.write(offset, bytes);
  if (partial.size() < size) return {partial.size(), false};

  if (sha256_of_file(partial.path()) != sha256) {
    fs::remove(partial.path());
    fail(Code::kDataLoss, "the uploaded bytes do not have the hash {}", sha256);
  }
  rename_durably(partial.path(), path_of(sha256));
  return {size, true};
}

File BlobStore::open(const std::string& sha256) const {
  try {
    return File::for_reading(path_of(sha256));
  } catch (const Error& error) {
    if (error.code() == Code::kNotFound) fail(Code::kNotFound, "there is no blob {}", sha256);
    throw;
  }
}

void BlobStore::require(const v1::File& file) const {
  checked_relative(file.path());
  if (size_of(path_of(file.sha256())) != file.size_bytes() || file.size_bytes() < 0) {
    fail(Code::kFailedPrecondition, "{} has not been uploaded with that hash and size",
         file.path());
  }
}

void BlobStore::remove(const std::string& sha256) { fs::remove(path_of(sha256)); }

}  // namespace hone::server
