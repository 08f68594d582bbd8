#pragma once

#include <chrono>
#include <map>
#include <string>

namespace hone::server {

// Where a bucket is, and the keys to it. Every request goes as a URL with a signature of AWS's
// version 4, as those must that are handed to others; libcurl makes none of that kind.
class S3Signer {
 public:
  struct Request {
    std::string method = "GET";
    // Within the bucket, and not escaped. Empty for the bucket itself.
    std::string key;
    std::map<std::string, std::string> query;
    // Those that must be sent as they are here, with their names in lower case.
    std::map<std::string, std::string> headers;
  };

  // Reads the AWS_* variables.
  explicit S3Signer(const std::string& bucket);

  bool uses_tls() const { return scheme_ == "https"; }
  std::string sign(
      const Request& request, std::chrono::seconds term,
      std::chrono::system_clock::time_point now = std::chrono::system_clock::now()) const;

 private:
  std::string scheme_ = "https";
  std::string host_;
  // Empty if the host's name has the bucket's.
  std::string bucket_path_;
  std::string region_;
  std::string key_id_;
  std::string secret_;
  std::string session_token_;
};

// Escapes all but its slashes.
std::string escape_key(const std::string& key);

}  // namespace hone::server
