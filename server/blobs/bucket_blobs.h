#pragma once

#include "server/blobs/blobs.h"
#include "server/blobs/bucket.h"

namespace hone::server {

// Blobs in an S3 bucket, which any number of servers share. The store says which object holds
// which, so its transactions are all the locks that they need.
class BucketBlobs final : public Blobs {
 public:
  enum class SignedUrls { kNever, kOnlyWithTls, kAlways };

  // Of the data folder it needs only room for drafts.
  BucketBlobs(const std::string& url, const fs::path& data_folder, Store& store,
              SignedUrls signed_urls);

  std::string identity(bool makes_it) override;
  std::string name() const override { return bucket_.url_of(""); }
  std::string place_of(const std::string& sha256) override;
  bool is_away() const override { return bucket_.is_away(); }
  std::optional<std::int64_t> size_of(Tables& tables, const std::string& sha256) override;
  std::vector<std::string> list() override;
  Chunks open(const std::string& sha256, std::int64_t offset) override;
  bool is_whole(const std::string& sha256) override;
  std::unique_lock<std::mutex> lock(const std::string& /*sha256*/) override { return {}; }
  std::int64_t received_bytes(const Upload& upload) override;
  std::int64_t reserved_bytes(Tables& tables, const Upload& upload) override;
  std::int64_t reserved_bytes(Tables& tables, const std::string& user) override;
  std::unique_ptr<Writer> open_upload(const Upload& upload, std::int64_t size,
                                      Record record) override;
  fs::path draft_folder(const std::string& /*user*/) override { return drafts_; }
  std::optional<v1::Blob> offer_parts(const Upload& upload, std::int64_t size) override;
  std::optional<std::string> offer_url(const std::string& sha256) override;
  void adopt(const Draft& draft, const Upload& upload, const Record& record) override;
  // It also takes back a blob that is whole again.
  void set_aside_if_damaged(const std::string& sha256) override;
  bool remove_released() override;
  void drop_uploads(Time before) override;

 private:
  std::optional<ObjectTable::Object> find(const std::string& sha256);
  bool has_hash(const ObjectTable::Object& object, const std::string& sha256);
  // Returns whether there were any.
  bool remove_loose(std::int64_t time);

  Bucket bucket_;
  fs::path drafts_;
  Store& store_;
  bool signs_urls_;
};

}  // namespace hone::server
