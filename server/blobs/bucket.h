#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "common/net/http.h"
#include "server/blobs/s3_signer.h"

namespace hone::server {

// The objects under one prefix of an S3 bucket. A request is tried a few times, after growing and
// random pauses. It throws Code::kNotFound for an object or an upload that is gone or has changed,
// and Code::kResourceExhausted for a bucket that is full. All else is Code::kUnavailable, as no job
// is at fault for it. Safe to share between threads.
class Bucket {
 public:
  struct Part {
    std::int64_t size;
    std::string etag;
  };
  // By their numbers, from 1.
  using Parts = std::map<std::int64_t, Part>;

  // `s3://BUCKET/PREFIX`
  explicit Bucket(const std::string& url);

  std::string url_of(const std::string& name) const {
    return "s3://" + bucket_ + "/" + prefix_ + name;
  }
  bool uses_tls() const { return signer_.uses_tls(); }
  // Whether the last request has failed, for another reason than its object.
  bool is_away() const { return is_away_; }

  void put(const std::string& name, std::string_view bytes);
  std::string get(const std::string& name);
  // Fewer bytes only at the end. With an `etag`, only of that very object.
  std::string get(const std::string& name, std::int64_t offset, std::int64_t size,
                  const std::string& etag = "");
  // Of an object that is not empty.
  Part describe(const std::string& name);
  void remove(const std::string& name);
  // Their names.
  std::vector<std::string> list(const std::string& prefix);

  // Returns the id of the upload.
  std::string begin_parts(const std::string& name);
  void put_part(const std::string& name, const std::string& id, std::int64_t number,
                std::string_view bytes);
  Parts list_parts(const std::string& name, const std::string& id);
  void join_parts(const std::string& name, const std::string& id, const Parts& parts);
  // Of every unfinished upload to that name.
  void drop_parts(const std::string& name);
  // Within the bucket, and only from an object that is still as it was `described`.
  void copy(const std::string& from, const Part& described, const std::string& to);

  // For others. The second takes exactly that many bytes.
  std::string sign_get(const std::string& name) const;
  std::string sign_put_part(const std::string& name, const std::string& id, std::int64_t number,
                            std::int64_t size) const;

 private:
  net::Response send(S3Signer::Request request, std::string_view body = {});
  net::Response send_once(const S3Signer::Request& request, std::string_view body) const;

  std::string bucket_;
  // Empty, or with a slash at its end.
  std::string prefix_;
  S3Signer signer_;
  std::atomic<bool> is_away_ = false;
};

}  // namespace hone::server
