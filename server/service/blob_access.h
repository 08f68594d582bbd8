#pragma once

#include <functional>

#include "hone/v1/blob_service.pb.h"
#include "server/service/server_state.h"

namespace hone::server {

// Gives the next of some bytes, and nothing after the last.
using Chunks = std::function<std::optional<std::string>()>;

// What one caller may do with blobs. A blob to which the caller has no reference looks missing,
// even if someone else has stored it: the only way to get a reference is to upload every byte. The
// constructor's arguments must outlive it.
class BlobAccess {
 public:
  // Under a lease, the caller has what that job has.
  BlobAccess(ServerState& server, const Caller& caller, std::string lease_id);

  v1::Blob status(const std::string& sha256) const;
  // Throws Code::kResourceExhausted if the disk or the user's share cannot take the whole blob.
  v1::Blob write(const std::string& sha256, std::int64_t size, std::int64_t offset,
                 std::string_view bytes) const;
  // From offset 0 it checks the hash before it gives the last chunk, and a damaged blob leaves the
  // store.
  Chunks read(const std::string& sha256, std::int64_t offset = 0) const;

 private:
  BlobOwner find_owner(Tables& tables) const;
  bool reaches(Tables& tables, const std::string& sha256) const;
  // These need the blob's lock. The first gives its size, if the caller has it.
  std::optional<std::int64_t> keep_if_ours(const std::string& sha256) const;
  void add_reference(const std::string& sha256, std::int64_t size) const;

  ServerState& server_;
  const Caller& caller_;
  std::string lease_id_;
};

}  // namespace hone::server
