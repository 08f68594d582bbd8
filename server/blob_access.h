#pragma once

#include <functional>

#include "hone/v1/blob_service.pb.h"
#include "server/ledger.h"

namespace hone::server {

// What one caller may do with blobs. One that it does not hold is as if it were not there, even if
// someone else does: the way to get a hold is to send every byte. Its arguments must outlive it.
class BlobAccess {
 public:
  // Under a lease, the caller has what that job has.
  BlobAccess(Ledger& ledger, const Caller& caller, std::string lease_id);

  v1::Blob status(const std::string& sha256) const;
  // Throws Code::kResourceExhausted if the disk or the user's share cannot take the whole blob.
  v1::Blob write(const std::string& sha256, std::int64_t size, std::int64_t offset,
                 std::string_view bytes) const;
  // From offset 0 it checks the hash, and a damaged blob leaves the store.
  void read(const std::string& sha256, std::int64_t offset,
            const std::function<void(std::string)>& send) const;

 private:
  Holder find_holder(Tables& tables) const;
  bool reaches(Tables& tables, const std::string& sha256) const;
  // These need the blob's lock. The first gives its size, if the caller has it.
  std::optional<std::int64_t> keep_if_ours(const std::string& sha256) const;
  void hold(const std::string& sha256, std::int64_t size) const;

  Ledger& ledger_;
  const Caller& caller_;
  std::string lease_id_;
};

}  // namespace hone::server
