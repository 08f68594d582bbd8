#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "common/base/hash.h"
#include "hone/v1/blob_service.pb.h"
#include "server/store/store.h"

namespace hone::server {

// Gives the next of some bytes, and nothing after the last.
using Chunks = std::function<std::optional<std::string>()>;

// Bytes whose hash is not known before their end, in a file that goes with this.
class Draft {
 public:
  explicit Draft(const fs::path& folder);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  void append(std::string_view bytes);
  const fs::path& path() const { return file_.path(); }
  std::int64_t size() const { return size_; }
  // Returns their hash.
  std::string finish() { return hash_.finish(); }

 private:
  File file_;
  Sha256 hash_;
  std::int64_t size_ = 0;
};

// Immutable files named by their SHA-256. A blob exists only once it is whole, verified and safely
// stored, and goes only after the store has released it. It knows nothing of who may see one. Only
// what takes `Tables` may be called within a transaction. Safe to share between threads.
class Blobs {
 public:
  using Time = std::chrono::system_clock::time_point;
  // The write that refers to a new blob. None appears without it.
  using Record = Store::Body;

  // One stream of an upload.
  class Writer {
   public:
    virtual ~Writer() = default;
    // Needs the blob's lock. `offset` may repeat what has been received, but not leave a gap.
    // Returns true for the chunk that completes the blob, or throws Code::kDataLoss and discards
    // the upload.
    virtual bool write(std::int64_t offset, std::string_view bytes) = 0;
    // For a stream that ends before that: keeps all for the next one, and says how much it is.
    virtual std::int64_t pause() = 0;
  };

  virtual ~Blobs() = default;

  // It stays the same wherever the blobs are moved as a whole. Without `makes_it`, it may be empty.
  virtual std::string identity(bool makes_it) = 0;
  // For messages.
  virtual std::string name() const = 0;
  virtual std::string place_of(const std::string& sha256) = 0;
  virtual bool is_away() const { return false; }

  virtual std::optional<std::int64_t> size_of(Tables& tables, const std::string& sha256) = 0;
  // Sorted. With any that the store knows nothing of.
  virtual std::vector<std::string> list() = 0;
  // It does not check the bytes. Throws Code::kDataLoss if the blob is missing or set aside.
  virtual Chunks open(const std::string& sha256, std::int64_t offset) = 0;
  // Reads all of it, and changes nothing.
  virtual bool is_whole(const std::string& sha256) = 0;

  // To be held from looking at a blob until the database agrees with what was seen or done.
  virtual std::unique_lock<std::mutex> lock(const std::string& sha256) = 0;

  virtual std::int64_t received_bytes(const Upload& upload) = 0;
  // The room that an unfinished upload has taken, and all of a user's.
  virtual std::int64_t reserved_bytes(Tables& tables, const Upload& upload) = 0;
  virtual std::int64_t reserved_bytes(Tables& tables, const std::string& user) = 0;
  // Throws Code::kResourceExhausted if that many more bytes would leave the database no room.
  virtual void require_room(std::int64_t /*bytes*/) {}
  virtual std::unique_ptr<Writer> open_upload(const Upload& upload, std::int64_t size,
                                              Record record) = 0;
  virtual fs::path draft_folder(const std::string& user) = 0;

  // Those that can be reached without the server offer signed URLs.
  virtual std::optional<v1::Blob> offer_parts(const Upload& /*upload*/, std::int64_t /*size*/) {
    return {};
  }
  virtual std::optional<std::string> offer_url(const std::string& /*sha256*/) { return {}; }

  // These two need the blob's lock.
  virtual void adopt(const Draft& draft, const Upload& upload, const Record& record) = 0;
  // If the blob has lost its hash, it counts as missing from then on, and the log says so.
  virtual void set_aside_if_damaged(const std::string& sha256) = 0;

  // Deletes some of those that the store has released, and says whether there may be more.
  virtual bool remove_released() = 0;
  // Removes the uploads that have not grown since then, or whose lease is over.
  virtual void drop_uploads(Time before) = 0;
};

// An upload that nothing has come to use by then is dropped.
inline constexpr std::chrono::hours kUnusedUploadsLast{24};

// Refuses anything but a SHA-256.
std::string checked_hash(const std::string& sha256);
// The errors of Writer::write.
[[noreturn]] void fail_with_gap(std::int64_t offset, std::int64_t received);
[[noreturn]] void fail_with_other_hash(const std::string& sha256);

// Stores what `open` gives from an offset on, and goes on from an earlier try. Needs the blob's
// lock.
void upload_all(Blobs& blobs, const Upload& upload, std::int64_t size,
                const std::function<Chunks(std::int64_t)>& open, const Blobs::Record& record);
Chunks chunks_of_file(const fs::path& path, std::int64_t offset);

}  // namespace hone::server
