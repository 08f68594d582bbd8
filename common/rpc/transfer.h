#pragma once

#include <stop_token>
#include <string>

#include "common/base/files.h"
#include "common/rpc/connection.h"
#include "hone/v1/blob_service.grpc.pb.h"
#include "hone/v1/job.pb.h"

namespace hone::rpc {

// Moves files to and from the server's blob store, in flat memory. A transfer that breaks goes on
// from where it stopped. Safe to share between threads.
class Transfers {
 public:
  // A worker names its lease.
  explicit Transfers(Connection connection, std::string lease_id = "");

  // Sends what the server lacks of `local`, which `file` describes. Returns false if that is
  // nothing.
  bool upload(const fs::path& local, const v1::File& file, const std::stop_token& stop = {}) const;
  // `local` appears only once it is whole and verified; until then its bytes lie beside it, for a
  // later call too. One caller at a time for each `local`.
  void download(const v1::File& file, const fs::path& local,
                const std::stop_token& stop = {}) const;

 private:
  bool send_rest(const fs::path& local, const v1::File& file, const std::stop_token& stop) const;
  void fetch_rest(const v1::File& file, const File& partial, const std::stop_token& stop) const;

  Connection connection_;
  std::string lease_id_;
  std::unique_ptr<v1::BlobService::Stub> stub_;
};

}  // namespace hone::rpc
