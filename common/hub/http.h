#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <stop_token>
#include <string>
#include <string_view>

namespace hone::hub {

struct Request {
  std::string url;
  // Sent as a bearer token, and not passed on when a redirect leads to another host.
  std::string token;
  // `NAME:PASSWORD`, as a URL holds them. It takes the token's place.
  std::string login;
  bool headers_only = false;
  // Asks for the body from this byte on.
  std::int64_t offset = 0;
  // Given the status and each piece of a successful body. Without it, the body is in the Response.
  std::function<void(long, std::string_view)> sink;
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

std::string url_escape(const std::string& text);

}  // namespace hone::hub
