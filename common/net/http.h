#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

namespace hone::net {

struct Request {
  std::string url;
  // Sent as a bearer token, and not passed on when a redirect leads to another host.
  std::string token;
  // `NAME:PASSWORD`, as a URL holds them. It takes the token's place.
  std::string login;
  // Unless it is empty, the body is sent with it. It must outlive the call.
  std::string method;
  std::string_view body;
  // Each as `Name: value`.
  std::vector<std::string> headers;
  bool headers_only = false;
  // Asks for the body from this byte on.
  std::int64_t offset = 0;
  // Given the status and each piece of a successful body. Without it, the body is in the Response.
  std::function<void(long, std::string_view)> sink;
  long connect_seconds = 20;
  // How long the transfer may stand still. Unset, HF_HUB_DOWNLOAD_TIMEOUT says.
  std::optional<long> stall_seconds;
  // Leaves the connection open for this thread's next such request.
  bool keeps_connection = false;
};

struct Response {
  long status = 0;
  // Of every response along the redirects, the later over the earlier; names in lower case.
  std::map<std::string, std::string> headers;
  std::string body;

  std::string header(const std::string& name) const;
};

// Follows redirects and honours the usual proxy and certificate variables. Throws
// Code::kUnavailable if no whole response arrives.
Response send(const Request& request, const std::stop_token& stop);

// Repeats `work` while it throws Code::kUnavailable, until it has failed often with `progress`
// unchanged.
void with_retries(
    const std::stop_token& stop, const std::function<void()>& work,
    const std::function<std::int64_t()>& progress = [] { return 0; });

// Takes `NAME:PASSWORD@` out of a URL, and returns that without the `@`.
std::string take_login(std::string& url);

std::string url_escape(const std::string& text);

}  // namespace hone::net
