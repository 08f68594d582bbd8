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

std::int64_t BlobAccess::require_reach(const std::string& sha256) const {
  const auto size = server_.store.read([&](Tables& tables) {
    return reaches(tables, checked_hash(sha256)) ? tables.references.size_of(sha256) : std::nullopt;
  });
  if (!size) fail(Code::kNotFound, "there is no blob {}", sha256);
  return *size;
}

Upload BlobAccess::upload_of(const std::string& sha256) const {
  const BlobOwner owner = server_.store.read([&](Tables& tables) { return find_owner(tables); });
  return {owner.user, lease_id_, checked_hash(sha256)};
}

// It also finds out whether the lease still holds.
void BlobAccess::require_room(const Upload& upload, std::int64_t size) const {
  server_.store.read([&](Tables& tables) {
    find_owner(tables);
    const std::int64_t missing = size - server_.blobs.reserved_bytes(tables, upload);
    // A blob that the user has already will count only once.
    if (missing <= 0 || tables.references.has({upload.user}, upload.sha256))
      return server_.blobs.require_room(missing);
    server_.require_room(tables, upload.user, missing);
  });
}

void BlobAccess::add_reference(Tables& tables, const std::string& sha256, std::int64_t size) const {
  v1::File file;
  file.set_sha256(sha256);
  file.set_size_bytes(size);
  tables.references.add(find_owner(tables), part::kUploaded, file);
}

// A job's references change only by its own worker's calls. A user's may go with a job that is
// deleted, so one is added that lasts until the submission.
std::optional<std::int64_t> BlobAccess::keep_if_ours(const std::string& sha256) const {
  std::optional<std::int64_t> recorded;
  std::optional<std::int64_t> size;
  const auto look = [&](Tables& tables) {
    recorded = reaches(tables, sha256) ? tables.references.size_of(sha256) : std::nullopt;
    size = recorded ? server_.blobs.size_of(tables, sha256) : std::nullopt;
  };
  server_.store.read(look);
  if (!recorded || (size == recorded && !lease_id_.empty())) return size;
  // The sender has the file, so this is the moment to mend it. A large one would take too long to
  // read.
  constexpr std::int64_t kMostRead = 64 << 20;
  if (size && (size != recorded || *recorded <= kMostRead))
    server_.blobs.set_aside_if_damaged(sha256);
  server_.store.write([&](Tables& tables) {
    look(tables);
    // What is only shared with the caller does not become theirs.
    const bool is_ours = sees_every_job(caller_) || tables.references.has({caller_.user()}, sha256);
    if (size && lease_id_.empty() && is_ours) add_reference(tables, sha256, *size);
  });
  return size;
}

v1::Blob BlobAccess::status(const std::string& sha256, std::int64_t size) const {
  const auto lock = server_.blobs.lock(sha256);
  if (const auto whole = keep_if_ours(sha256)) return describe(sha256, *whole, true);
  const Upload upload = upload_of(sha256);
  if (size > 0) require_room(upload, size);
  std::optional<v1::Blob> offered = server_.blobs.offer_parts(upload, size);
  if (!offered) return describe(sha256, server_.blobs.received_bytes(upload), false);
  offered->set_name("blobs/" + sha256);
  return *offered;
}

v1::Blob BlobAccess::write(const std::string& sha256, std::int64_t size, std::int64_t offset,
                           std::string_view bytes) {
  if (offset < 0 || size < 0 || offset > size - std::ssize(bytes)) {
    refuse("{} bytes at {} do not lie within a blob of {}", bytes.size(), offset, size);
  }
  if (stream_ && (stream_->upload.sha256 != sha256 || stream_->size != size)) pause();
  const auto lock = server_.blobs.lock(sha256);
  std::optional<Stream> stream = std::exchange(stream_, std::nullopt);
  if (!stream) {
    if (const auto whole = keep_if_ours(sha256)) return describe(sha256, *whole, true);
    stream = {upload_of(sha256), size};
  }
  require_room(stream->upload, size);
  if (!stream->writer) {
    stream->writer = server_.blobs.open_upload(
        stream->upload, size, [=, this](Tables& tables) { add_reference(tables, sha256, size); });
  }
  try {
    if (stream->writer->write(offset, bytes)) return describe(sha256, size, true);
  } catch (const Error& error) {
    // There is a gap if another stream has finished the upload.
    const auto whole =
        error.code() == Code::kFailedPrecondition ? keep_if_ours(sha256) : std::nullopt;
    if (!whole) throw;
    return describe(sha256, *whole, true);
  }
  stream_ = std::move(stream);
  return describe(sha256, offset + std::ssize(bytes), false);
}

v1::Blob BlobAccess::pause() {
  const std::optional<Stream> stream = std::exchange(stream_, std::nullopt);
  return stream ? describe(stream->upload.sha256, stream->writer->pause(), false) : v1::Blob();
}

std::optional<std::string> BlobAccess::url_of(const std::string& sha256) const {
  require_reach(sha256);
  return server_.blobs.offer_url(sha256);
}

Chunks BlobAccess::read(const std::string& sha256, std::int64_t offset) const {
  if (offset < 0) refuse("the offset cannot be negative");
  const auto lock = server_.blobs.lock(sha256);
  const std::int64_t size = require_reach(sha256);
  auto hash = offset == 0 ? std::make_shared<Sha256>() : nullptr;
  return [&blobs = server_.blobs, next = server_.blobs.open(sha256, offset), sha256, size, hash,
          offset]() mutable {
    try {
      std::optional<std::string> chunk = next();
      if (hash && chunk) hash->add(*chunk);
      if (chunk) offset += std::ssize(*chunk);
      const bool is_last = !chunk || offset >= size;
      if ((chunk && offset > size) ||
          (hash && is_last && std::exchange(hash, nullptr)->finish() != sha256))
        fail(Code::kDataLoss, "the server's copy is damaged ({})", blobs.place_of(sha256));
      return chunk;
    } catch (const Error& error) {
      if (error.code() != Code::kDataLoss) throw;
      const auto setting_aside = blobs.lock(sha256);
      blobs.set_aside_if_damaged(sha256);
      throw;
    }
  };
}

}  // namespace hone::server
