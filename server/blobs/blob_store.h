#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/files.h"
#include "common/base/hash.h"

namespace hone::server {

// Immutable files named by their SHA-256. A blob exists only once it is whole, verified and synced.
// It knows nothing of who may see one. Safe to share between threads.
class BlobStore {
 public:
  // A blob on its way. Each sender has its own, so that none gains or suffers by another's bytes.
  struct Upload {
    std::string user;
    // Empty unless a worker sends it.
    std::string lease_id;
    std::string sha256;
  };

  // Bytes whose hash is not known before their end. They go with it, unless the store adopts them.
  class Draft {
   public:
    Draft(const BlobStore& store, const std::string& user);
    Draft(const Draft&) = delete;
    Draft& operator=(const Draft&) = delete;
    ~Draft();

    void append(std::string_view bytes);
    std::int64_t size() const { return size_; }
    // Returns their hash.
    std::string finish() { return hash_.finish(); }

   private:
    friend class BlobStore;
    File file_;
    Sha256 hash_;
    std::int64_t size_ = 0;
  };

  explicit BlobStore(const fs::path& data_folder);

  const fs::path& root() const { return root_; }
  fs::path path_of(const std::string& sha256) const;
  std::optional<std::int64_t> size_of(const std::string& sha256) const;
  std::vector<std::string> list() const;

  // To be held from looking at a blob until the database agrees with what was seen or done.
  std::unique_lock<std::mutex> lock(const std::string& sha256);
  // While this is held shared, also by another process, the server deletes no blob.
  File open_root() const { return File::for_reading(root_); }

  std::int64_t received_bytes(const Upload& upload) const;
  // Of all the user's unfinished uploads.
  std::int64_t received_bytes(const std::string& user) const;
  // Throws Code::kResourceExhausted if that many more bytes would leave the database no room.
  void require_room(std::int64_t bytes) const { require_room_on_disk(root_, bytes); }

  // These need the blob's lock.
  //
  // `offset` may repeat what has been received, but not leave a gap. Returns true for the chunk
  // that completes the blob, or throws Code::kDataLoss and discards the upload. `on_verified` runs
  // just before the blob appears, so that none appears unrecorded.
  bool write(const Upload& upload, std::int64_t size, std::int64_t offset, std::string_view bytes,
             const std::function<void()>& on_verified);
  // The blob must have been recorded.
  void adopt(const Draft& draft, const std::string& sha256);
  void remove(const std::string& sha256);
  // Moves the blob out of the store if it has lost its hash, and logs that.
  void set_aside_if_damaged(const std::string& sha256);

  // Removes the uploads that have not grown since then, or whose lease is over.
  void drop_uploads(fs::file_time_type before,
                    const std::function<bool(const std::string&)>& is_leased);

 private:
  fs::path folder_of(const std::string& user) const;
  fs::path path_of(const Upload& upload) const;

  fs::path root_;
  std::array<std::mutex, 1024> mutexes_;
};

}  // namespace hone::server
