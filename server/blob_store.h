#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>

#include "common/files.h"
#include "hone/v1/job.pb.h"

namespace hone::server {

// Immutable files named by their SHA-256. A blob exists only once it is whole, verified and synced.
// Safe to share between threads, also when several upload the same blob.
class BlobStore {
 public:
  struct Status {
    std::int64_t received_bytes;
    bool complete;
  };

  explicit BlobStore(fs::path root);

  Status status(const std::string& sha256);
  // `offset` may repeat what has been received, but not leave a gap. The chunk that brings the blob
  // to `size` bytes completes it, or throws Code::kDataLoss and discards it.
  Status write(const std::string& sha256, std::int64_t size, std::int64_t offset,
               std::string_view bytes);
  File open(const std::string& sha256) const;
  // Refuses a file whose name is unsafe, or whose content is not here.
  void require(const v1::File& file) const;
  void remove(const std::string& sha256);

 private:
  fs::path path_of(const std::string& sha256) const;
  fs::path partial_path_of(const std::string& sha256) const;
  std::mutex& mutex_of(const std::string& sha256);

  fs::path root_;
  std::array<std::mutex, 256> mutexes_;
};

}  // namespace hone::server
