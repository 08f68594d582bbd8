#pragma once

#include <stop_token>
#include <string>

#include "common/base/files.h"
#include "common/rpc/connection.h"
#include "hone/v1/blob_service.grpc.pb.h"
#include "hone/v1/job.pb.h"

namespace hone::rpc {

// Moves files to and from the server's blob store, in flat memory. A transfer that breaks goes on
// from where it stopped. Large files go straight to and from its bucket, where it offers that and
// they get through. Safe to share between threads.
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
  // Sends those parts that can go straight to the bucket, and returns what the server then has.
  v1::Blob send_parts(const fs::path& local, const v1::File& file, bool& has_sent,
                      const std::stop_token& stop) const;
  void fetch_rest(const v1::File& file, const File& partial, bool takes_url,
                  const std::stop_token& stop) const;

  bool tries_bucket() const;
  void rest_bucket() const;

  using Clock = std::chrono::steady_clock;

  Connection connection_;
  std::string lease_id_;
  std::shared_ptr<std::atomic<Clock::time_point>> bucket_rests_until_ =
      std::make_shared<std::atomic<Clock::time_point>>();
};

}  // namespace hone::rpc
