#include "server/service/blob_access.h"

#include "common/base/error.h"
#include "common/base/hash.h"
#include "common/base/limits.h"
#include "server/service/dispatcher.h"

namespace hone::server {
namespace {

v1::Blob describe(const std::string& sha256, std::int64_t received_bytes, bool complete) {
  v1::Blob blob;
  blob.set_name("blobs/" + sha256);
  blob.set_received_bytes(received_bytes);
  blob.set_complete(complete);
  return blob;
}

}  // namespace

BlobAccess::BlobAccess(ServerState& server, const Caller& caller, std::string lease_id)
    : server_(server), caller_(caller), lease_id_(std::move(lease_id)) {
  const bool is_worker = caller.role() == v1::Token::WORKER;
  if (caller.role() != v1::Token::ROLE_UNSPECIFIED && is_worker == lease_id_.empty()) {
    fail(Code::kPermissionDenied,
         "a worker reaches files only under a lease, and no one else has one");
  }
}

BlobOwner BlobAccess::find_owner(Tables& tables) const {
  if (lease_id_.empty()) return {caller_.user()};
  const JobRecord record = require_lease(tables.jobs.find_by_lease(lease_id_), lease_id_, caller_);
  return {record.job().owner(), job_id(record.job().name())};
}

bool BlobAccess::reaches(Tables& tables, const std::string& sha256) const {
  if (lease_id_.empty()) return may_use(caller_, sha256, tables.references);
  return tables.references.has(find_owner(tables), sha256);
}

void BlobAccess::add_reference(const std::string& sha256, std::int64_t size) const {
  v1::File file;
  file.set_sha256(sha256);
  file.set_size_bytes(size);
  server_.store.write(
      [&](Tables& tables) { tables.references.add(find_owner(tables), part::kUploaded, file); });
}

// A job's references change only by its own worker's calls. A user's may go with a job that is
// deleted, so one is added that lasts until the submission.
std::optional<std::int64_t> BlobAccess::keep_if_ours(const std::string& sha256) const {
  const auto recorded = server_.store.read([&](Tables& tables) {
    return reaches(tables, sha256) ? tables.references.size_of(sha256) : std::nullopt;
  });
  if (!recorded) return std::nullopt;
  // The sender has the file, so this is the moment to mend it. A large one would take too long to
  // read.
  constexpr std::int64_t kMostRead = 64 << 20;
  if (server_.blobs.size_of(sha256) != recorded || (lease_id_.empty() && *recorded <= kMostRead))
    server_.blobs.set_aside_if_damaged(sha256);
  const auto size = server_.blobs.size_of(sha256);
  if (size && lease_id_.empty()) add_reference(sha256, *size);
  return size;
}

v1::Blob BlobAccess::status(const std::string& sha256) const {
  const auto lock = server_.blobs.lock(sha256);
  if (const auto size = keep_if_ours(sha256)) return describe(sha256, *size, true);
  const BlobOwner owner = server_.store.read([&](Tables& tables) { return find_owner(tables); });
  return describe(sha256, server_.blobs.received_bytes({owner.user, lease_id_, sha256}), false);
}

v1::Blob BlobAccess::write(const std::string& sha256, std::int64_t size, std::int64_t offset,
                           std::string_view bytes) const {
  if (offset < 0 || size < 0 || offset > size - std::ssize(bytes)) {
    refuse("{} bytes at {} do not lie within a blob of {}", bytes.size(), offset, size);
  }
  const auto lock = server_.blobs.lock(sha256);
  if (const auto whole = keep_if_ours(sha256)) return describe(sha256, *whole, true);

  const BlobOwner owner = server_.store.read([&](Tables& tables) { return find_owner(tables); });
  const BlobStore::Upload upload{owner.user, lease_id_, sha256};
  const std::int64_t missing = size - server_.blobs.received_bytes(upload);
  server_.store.read([&](Tables& tables) {
    // A blob that the user has already will count only once.
    if (tables.references.has({owner.user}, sha256)) return server_.blobs.require_room(missing);
    server_.require_room(tables, owner.user, missing);
  });
  if (!server_.blobs.write(upload, size, offset, bytes, [&] { add_reference(sha256, size); })) {
    return describe(sha256, server_.blobs.received_bytes(upload), false);
  }
  return describe(sha256, size, true);
}

Chunks BlobAccess::read(const std::string& sha256, std::int64_t offset) const {
  if (offset < 0) refuse("the offset cannot be negative");
  const fs::path path = server_.blobs.path_of(sha256);
  const auto lock = server_.blobs.lock(sha256);
  if (!server_.store.read([&](Tables& tables) { return reaches(tables, sha256); })) {
    fail(Code::kNotFound, "there is no blob {}", sha256);
  }
  if (!fs::exists(path))
    fail(Code::kDataLoss, "the server's copy is damaged or lost ({})", path.string());

  const auto file = std::make_shared<File>(File::for_reading(path));
  auto hash = offset == 0 ? std::make_shared<Sha256>() : nullptr;
  return [&blobs = server_.blobs, sha256, file, hash, offset]() mutable {
    std::string chunk = file->read(offset, limits::kChunkBytes);
    offset += std::ssize(chunk);
    if (hash) hash->add(chunk);
    if (hash && offset >= file->size() && std::exchange(hash, nullptr)->finish() != sha256) {
      const auto setting_aside = blobs.lock(sha256);
      blobs.set_aside_if_damaged(sha256);
      fail(Code::kDataLoss, "the server's copy is damaged ({})", file->path().string());
    }
    return chunk.empty() ? std::nullopt : std::optional(std::move(chunk));
  };
}

}  // namespace hone::server
