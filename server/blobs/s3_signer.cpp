#include "server/blobs/s3_signer.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_replace.h>
#include <fmt/chrono.h>
#include <fmt/ranges.h>
#include <openssl/hmac.h>

#include <regex>

#include "common/base/error.h"
#include "common/base/hash.h"
#include "common/base/text.h"
#include "common/net/http.h"

namespace hone::server {
namespace {

std::string hmac(const std::string& key, const std::string& text) {
  std::string digest(32, '\0');
  HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
       reinterpret_cast<const unsigned char*>(text.data()), text.size(),
       reinterpret_cast<unsigned char*>(digest.data()), nullptr);
  return digest;
}

// The first that is set. One that was read from a file may end in a line feed.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const auto value = environment(name)) return std::string(stripped(*value));
  }
  return "";
}

}  // namespace

std::string escape_key(const std::string& key) {
  return absl::StrReplaceAll(net::url_escape(key), {{"%2F", "/"}});
}

S3Signer::S3Signer(const std::string& bucket)
    : bucket_path_("/" + bucket),
      region_(variable({"AWS_REGION", "AWS_DEFAULT_REGION"})),
      key_id_(variable({"AWS_ACCESS_KEY_ID"})),
      secret_(variable({"AWS_SECRET_ACCESS_KEY"})),
      session_token_(variable({"AWS_SESSION_TOKEN"})) {
  if (key_id_.empty() || secret_.empty())
    refuse(
        "--blob_store needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; Hone reads no profile and "
        "no role");
  if (region_.empty()) region_ = "us-east-1";
  const std::string endpoint = variable({"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"});
  if (endpoint.empty()) {
    host_ = fmt::format("s3.{}.amazonaws.com{}", region_, region_.starts_with("cn-") ? ".cn" : "");
    // AWS's certificate covers no name with a further dot.
    if (bucket.find('.') != std::string::npos) return;
    host_ = bucket + "." + host_;
    bucket_path_.clear();
    return;
  }
  static const std::regex kEndpoint("(https?)://([^/@?#]+)/?");
  std::smatch parts;
  if (!std::regex_match(endpoint, parts, kEndpoint))
    refuse("AWS_ENDPOINT_URL is like https://HOST:PORT, without a login or a path");
  scheme_ = parts[1];
  host_ = parts[2];
  // No client sends the usual port.
  if (host_.ends_with(uses_tls() ? ":443" : ":80")) host_.resize(host_.rfind(':'));
}

std::string S3Signer::sign(const Request& request, std::chrono::seconds term,
                           std::chrono::system_clock::time_point now) const {
  const std::string time =
      fmt::format("{:%Y%m%dT%H%M%SZ}", fmt::gmtime(std::chrono::system_clock::to_time_t(now)));
  const std::vector<std::string> scope = {time.substr(0, 8), region_, "s3", "aws4_request"};

  std::map<std::string, std::string> headers = request.headers;
  headers["host"] = host_;
  std::vector<std::string> header_names;
  std::string header_lines;
  for (const auto& [name, value] : headers) {
    header_names.push_back(name);
    header_lines += fmt::format("{}:{}\n", name, value);
  }

  std::map<std::string, std::string> query = request.query;
  query["X-Amz-Algorithm"] = "AWS4-HMAC-SHA256";
  query["X-Amz-Credential"] = fmt::format("{}/{}", key_id_, fmt::join(scope, "/"));
  query["X-Amz-Date"] = time;
  query["X-Amz-Expires"] = std::to_string(term.count());
  query["X-Amz-SignedHeaders"] = fmt::to_string(fmt::join(header_names, ";"));
  if (!session_token_.empty()) query["X-Amz-Security-Token"] = session_token_;
  std::vector<std::string> pairs;
  pairs.reserve(query.size());
  for (const auto& [name, value] : query) pairs.push_back(name + "=" + net::url_escape(value));

  const std::string path = bucket_path_ + "/" + escape_key(request.key);
  const std::string canonical =
      fmt::format("{}\n{}\n{}\n{}\n{}\nUNSIGNED-PAYLOAD", request.method, path,
                  fmt::join(pairs, "&"), header_lines, fmt::join(header_names, ";"));
  std::string key = "AWS4" + secret_;
  for (const std::string& part : scope) key = hmac(key, part);
  const std::string signature = hmac(key, fmt::format("AWS4-HMAC-SHA256\n{}\n{}\n{}", time,
                                                      fmt::join(scope, "/"), sha256(canonical)));
  return fmt::format("{}://{}{}?{}&X-Amz-Signature={}", scheme_, host_, path, fmt::join(pairs, "&"),
                     absl::BytesToHexString(signature));
}

}  // namespace hone::server
