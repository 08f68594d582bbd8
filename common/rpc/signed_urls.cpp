#include "common/rpc/signed_urls.h"

#include <spdlog/spdlog.h>

#include "common/base/at_once.h"
#include "common/base/error.h"
#include "common/net/http.h"

namespace hone::rpc {
namespace {

void send_signed(net::Request request, const std::stop_token& stop) {
  request.connect_seconds = 5;
  request.stall_seconds = 30;
  request.keeps_connection = true;
  const long status = net::send(request, stop).status;
  if (status / 100 == 2) return;
  fail(status / 100 == 5 ? Code::kUnavailable : Code::kPermissionDenied, "HTTP {}", status);
}

bool gets_through(const std::function<void()>& transfer) try {
  transfer();
  return true;
} catch (const Error& error) {
  if (error.code() != Code::kUnavailable && error.code() != Code::kPermissionDenied) throw;
  spdlog::debug("the bucket is out of reach: {}", error.what());
  return false;
}

}  // namespace

bool put_parts(const File& source, const v1::Blob& blob, const std::stop_token& stop) {
  constexpr int kAtOnce = 4;
  const auto put = [&](std::int64_t at) {
    const v1::Blob::Part& part = blob.parts(static_cast<int>(at));
    const std::string bytes = source.read(part.offset(), part.size_bytes());
    send_signed({.url = part.url(),
                 .method = "PUT",
                 .body = bytes,
                 .headers = {"Content-Type: application/octet-stream"}},
                stop);
  };
  return gets_through([&] { for_each_at_once(blob.parts_size(), kAtOnce, put); });
}

bool get_rest(const std::string& url, const File& partial, std::int64_t size,
              const std::stop_token& stop) {
  const std::int64_t offset = partial.size();
  const auto append = [&](long status, std::string_view bytes) {
    if ((offset > 0 && status != 206) || partial.size() + std::ssize(bytes) > size)
      fail(Code::kUnavailable, "it gave other bytes than were asked for");
    partial.append(bytes);
  };
  return offset >= size ||
         gets_through([&] { send_signed({.url = url, .offset = offset, .sink = append}, stop); });
}

}  // namespace hone::rpc
