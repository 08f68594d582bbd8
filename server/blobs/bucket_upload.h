#pragma once

#include "server/blobs/blobs.h"
#include "server/blobs/bucket.h"

namespace hone::server {

// Blobs up to this size have one part, and always pass through the server.
inline constexpr std::int64_t kPartBytes = 8 << 20;

// The object's SHA-256, unless it is not as it was `described`.
std::string hash_object(Bucket& bucket, const std::string& name, const Bucket::Part& described);

// An upload to a bucket, which any server can go on with. Its parts gather under a staging name,
// from the server or straight from the sender. Once they are joined nobody can change them: the
// server then reads them for their hash, and has them copied to a name that no signed URL has ever
// had.
class BucketUpload final : public Blobs::Writer {
 public:
  BucketUpload(Bucket& bucket, Store& store, Upload upload, std::int64_t size,
               Blobs::Record record = {});

  std::int64_t received_bytes() const { return start_ + std::ssize(staging_.tail); }
  // With signed URLs for the next few that are missing.
  v1::Blob offer_parts();

  bool write(std::int64_t offset, std::string_view bytes) override;
  std::int64_t pause() override;

 private:
  bool is_in_parts() const { return size_ > kPartBytes; }
  std::int64_t part_bytes() const { return std::max(kPartBytes, size_ / 10'000 + 1); }
  std::int64_t size_of_part(std::int64_t number) const;
  bool has_part(std::int64_t number) const;

  void load();
  void require_staging();
  void discard();
  void send_tail();
  void finish();
  // Returns the name of the verified object.
  std::string store_tail();
  std::string store_parts();
  std::string reserve_name(const std::string& name);

  Bucket& bucket_;
  Store& store_;
  Upload upload_;
  std::int64_t size_;
  Blobs::Record record_;
  // It has no name until something must outlast this stream.
  ObjectTable::Staging staging_;
  Bucket::Parts parts_;
  // The end of the whole parts that follow each other from the start.
  std::int64_t start_ = 0;
  bool is_joined_ = false;
};

}  // namespace hone::server
