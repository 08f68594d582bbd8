#pragma once

#include <functional>

#include "hone/v1/blob_service.pb.h"
#include "server/service/server_state.h"

namespace hone::server {

// What one caller may do with blobs. A blob to which the caller has no reference looks missing,
// even if someone else has stored it: the only way to get a reference is to upload every byte. The
// constructor's arguments must outlive it.
class BlobAccess {
 public:
  // Under a lease, the caller has what that job has.
  BlobAccess(ServerState& server, const Caller& caller, std::string lease_id);

  // With the blob's size, it may offer parts.
  v1::Blob status(const std::string& sha256, std::int64_t size = 0) const;

  // The chunks of one stream, which `pause` ends unless the last has completed a blob. Throws
  // Code::kResourceExhausted if the disk or the user's share cannot take the whole blob.
  v1::Blob write(const std::string& sha256, std::int64_t size, std::int64_t offset,
                 std::string_view bytes);
  v1::Blob pause();

  // From offset 0 it checks the hash before it gives the last chunk. A damaged blob is set aside.
  Chunks read(const std::string& sha256, std::int64_t offset = 0) const;
  // A signed one, if the blob is large and can be read without the server.
  std::optional<std::string> url_of(const std::string& sha256) const;

 private:
  struct Stream {
    Upload upload;
    std::int64_t size;
    std::unique_ptr<Blobs::Writer> writer;
  };

  BlobOwner find_owner(Tables& tables) const;
  bool reaches(Tables& tables, const std::string& sha256) const;
  // Returns its recorded size.
  std::int64_t require_reach(const std::string& sha256) const;
  Upload upload_of(const std::string& sha256) const;
  void require_room(const Upload& upload, std::int64_t size) const;
  void add_reference(Tables& tables, const std::string& sha256, std::int64_t size) const;
  // It needs the blob's lock, and gives its size if the caller has it.
  std::optional<std::int64_t> keep_if_ours(const std::string& sha256) const;

  ServerState& server_;
  const Caller& caller_;
  std::string lease_id_;
  std::optional<Stream> stream_;
};

}  // namespace hone::server
