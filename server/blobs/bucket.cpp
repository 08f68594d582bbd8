#include "server/blobs/bucket.h"

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>

#include <pugixml.hpp>
#include <random>
#include <regex>
#include <set>
#include <sstream>
#include <thread>

#include "common/base/at_once.h"
#include "common/base/error.h"
#include "common/base/hash.h"

namespace hone::server {
namespace {

constexpr std::chrono::minutes kSignaturesLast{15};

// The name of the bucket, or else the prefix.
std::string part_of_url(const std::string& url, bool wants_bucket) {
  static const std::regex kUrl(R"(s3://([a-z0-9][a-z0-9.-]{1,62})((/[\w=+!-][\w.=+!-]*)*)/?)");
  std::smatch parts;
  if (url.size() > 800 || !std::regex_match(url, parts, kUrl)) {
    refuse(
        "--blob_store is like s3://BUCKET/PREFIX, with letters, digits and ._- between the "
        "slashes; "
        "the keys go into AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
  }
  if (wants_bucket) return parts[1];
  return parts[2].length() == 0 ? "" : parts[2].str().substr(1) + "/";
}

// An answer's root, which is empty if it is no XML.
class Xml {
 public:
  explicit Xml(const std::string& text) { document_.load_buffer(text.data(), text.size()); }

  pugi::xml_node root() const { return document_.document_element(); }
  std::string operator[](const char* child) const { return root().child_value(child); }
  bool is_truncated() const { return (*this)["IsTruncated"] == "true"; }

 private:
  pugi::xml_document document_;
};

// A request that failed in a way that another try may mend.
struct Passing : Error {
  using Error::Error;
};

// S3 begins its answer to a copy or a join before it knows how that ends.
void check_answer(const S3Signer::Request& request, const net::Response& response) {
  const bool is_ok = response.status / 100 == 2;
  if (is_ok && (request.method == "GET" || response.body.empty())) return;
  const Xml xml(response.body);
  if (is_ok && xml.root() && std::string_view(xml.root().name()) != "Error") return;
  const std::string code = xml["Code"];
  const std::string reason =
      fmt::format("HTTP {} {} {:.300}", response.status, code, xml["Message"]);
  if (std::set<std::string>{"NoSuchKey", "NoSuchUpload", "InvalidPart", "InvalidRange",
                            "PreconditionFailed"}
          .contains(code))
    fail(Code::kNotFound, "{}", reason);
  if (response.status == 507 || code.ends_with("QuotaExceeded"))
    fail(Code::kResourceExhausted, "{}", reason);
  if (is_ok || response.status / 100 == 5 || response.status == 429 ||
      std::set<std::string>{"RequestTimeout", "BadDigest", "IncompleteBody", "OperationAborted"}
          .contains(code))
    throw Passing(Code::kUnavailable, reason);
  fail(Code::kUnavailable, "{}", reason);
}

std::string md5_header(std::string_view bytes) {
  Digest digest("MD5");
  digest.add(bytes);
  return absl::Base64Escape(absl::HexStringToBytes(digest.finish()));
}

std::string byte_range(std::int64_t offset, std::int64_t size) {
  return fmt::format("bytes={}-{}", offset, offset + size - 1);
}

}  // namespace

Bucket::Bucket(const std::string& url)
    : bucket_(part_of_url(url, true)), prefix_(part_of_url(url, false)), signer_(bucket_) {}

net::Response Bucket::send_once(const S3Signer::Request& request, std::string_view body) const {
  net::Request sent{.url = signer_.sign(request, kSignaturesLast),
                    .method = request.method == "GET" ? "" : request.method,
                    .body = body,
                    .headers = {"Content-Type: application/octet-stream"},
                    .connect_seconds = 5,
                    .stall_seconds = request.method == "GET" ? 15 : 60,
                    .keeps_connection = true};
  for (const auto& [name, value] : request.headers)
    sent.headers.push_back(fmt::format("{}: {}", name, value));
  net::Response response;
  try {
    response = net::send(sent, {});
  } catch (const Error& error) {
    throw Passing(Code::kUnavailable, error.what());
  }
  check_answer(request, response);
  return response;
}

// While the bucket is known to be away, callers hear so after one try.
net::Response Bucket::send(S3Signer::Request request, std::string_view body) {
  const int most_tries = is_away_ ? 1 : 4;
  if (!request.key.empty()) request.key = prefix_ + request.key;
  if (!body.empty()) request.headers["content-md5"] = md5_header(body);
  for (int tries = 1;; ++tries) {
    try {
      net::Response response = send_once(request, body);
      is_away_ = false;
      return response;
    } catch (const Error& error) {
      if (error.code() != Code::kUnavailable) {
        is_away_ = false;
        fail(error.code(), "{}: {}", url_of(""), error.what());
      }
      if (tries == most_tries || !dynamic_cast<const Passing*>(&error)) {
        is_away_ = true;
        fail(Code::kUnavailable, "the bucket {} is away: {}", url_of(""), error.what());
      }
    }
    std::this_thread::sleep_for(
        std::chrono::milliseconds(std::random_device()() % (100U << tries)));
  }
}

void Bucket::put(const std::string& name, std::string_view bytes) { send({"PUT", name}, bytes); }

std::string Bucket::get(const std::string& name) { return send({"GET", name}).body; }

std::string Bucket::get(const std::string& name, std::int64_t offset, std::int64_t size,
                        const std::string& etag) {
  S3Signer::Request request{"GET", name, {}, {{"range", byte_range(offset, size)}}};
  if (!etag.empty()) request.headers["if-match"] = etag;
  return send(request).body;
}

// The answer to a HEAD would not tell a missing object from a missing bucket.
Bucket::Part Bucket::describe(const std::string& name) {
  const net::Response response = send({"GET", name, {}, {{"range", byte_range(0, 1)}}});
  const std::string range = response.header("content-range");
  Part whole{0, response.header("etag")};
  if (!absl::SimpleAtoi(range.substr(range.rfind('/') + 1), &whole.size))
    fail(Code::kUnavailable, "the bucket {} does not serve ranges", url_of(""));
  return whole;
}

void Bucket::remove(const std::string& name) try {
  send({"DELETE", name});
} catch (const Error& error) {
  if (error.code() != Code::kNotFound) throw;
}

std::vector<std::string> Bucket::list(const std::string& prefix) {
  std::vector<std::string> names;
  S3Signer::Request request{"GET", "", {{"list-type", "2"}, {"prefix", prefix_ + prefix}}};
  for (;;) {
    const Xml page(send(request).body);
    for (const pugi::xml_node entry : page.root().children("Contents"))
      names.push_back(std::string(entry.child_value("Key")).substr(prefix_.size()));
    if (!page.is_truncated()) return names;
    request.query["continuation-token"] = page["NextContinuationToken"];
  }
}

std::string Bucket::begin_parts(const std::string& name) {
  return Xml(send({"POST", name, {{"uploads", ""}}}).body)["UploadId"];
}

void Bucket::put_part(const std::string& name, const std::string& id, std::int64_t number,
                      std::string_view bytes) {
  send({"PUT", name, {{"uploadId", id}, {"partNumber", std::to_string(number)}}}, bytes);
}

Bucket::Parts Bucket::list_parts(const std::string& name, const std::string& id) {
  Parts parts;
  S3Signer::Request request{"GET", name, {{"uploadId", id}}};
  for (;;) {
    const Xml page(send(request).body);
    for (const pugi::xml_node part : page.root().children("Part")) {
      parts[part.child("PartNumber").text().as_llong()] = {part.child("Size").text().as_llong(),
                                                           part.child_value("ETag")};
    }
    if (!page.is_truncated()) return parts;
    request.query["part-number-marker"] = page["NextPartNumberMarker"];
  }
}

void Bucket::join_parts(const std::string& name, const std::string& id, const Parts& parts) {
  pugi::xml_document order;
  pugi::xml_node root = order.append_child("CompleteMultipartUpload");
  for (const auto& [number, part] : parts) {
    pugi::xml_node entry = root.append_child("Part");
    entry.append_child("PartNumber").text() = std::to_string(number).c_str();
    entry.append_child("ETag").text() = part.etag.c_str();
  }
  std::ostringstream text;
  order.save(text, "", pugi::format_raw);
  send({"POST", name, {{"uploadId", id}}}, text.str());
}

void Bucket::drop_parts(const std::string& name) try {
  const Xml page(send({"GET", "", {{"uploads", ""}, {"prefix", prefix_ + name}}}).body);
  for (const pugi::xml_node upload : page.root().children("Upload"))
    send({"DELETE", name, {{"uploadId", upload.child_value("UploadId")}}});
} catch (const Error& error) {
  if (error.code() != Code::kNotFound) throw;
}

// One request copies at most 5 GiB, and an object has at most 10,000 parts.
void Bucket::copy(const std::string& from, const Part& described, const std::string& to) {
  const std::int64_t step = std::max<std::int64_t>(256 << 20, described.size / 10'000 + 1);
  const std::int64_t count = (described.size + step - 1) / step;
  const std::string id = begin_parts(to);
  for_each_at_once(count, 8, [&](std::int64_t at) {
    send({"PUT",
          to,
          {{"uploadId", id}, {"partNumber", std::to_string(at + 1)}},
          {{"x-amz-copy-source", "/" + bucket_ + "/" + escape_key(prefix_ + from)},
           {"x-amz-copy-source-if-match", described.etag},
           {"x-amz-copy-source-range",
            byte_range(at * step, std::min(step, described.size - at * step))}}});
  });
  const Parts parts = list_parts(to, id);
  if (std::ssize(parts) != count) fail(Code::kNotFound, "a part of {} is missing", url_of(to));
  join_parts(to, id, parts);
}

std::string Bucket::sign_get(const std::string& name) const {
  return signer_.sign({"GET", prefix_ + name}, kSignaturesLast);
}

std::string Bucket::sign_put_part(const std::string& name, const std::string& id,
                                  std::int64_t number, std::int64_t size) const {
  return signer_.sign({"PUT",
                       prefix_ + name,
                       {{"uploadId", id}, {"partNumber", std::to_string(number)}},
                       {{"content-length", std::to_string(size)}}},
                      kSignaturesLast);
}

}  // namespace hone::server
