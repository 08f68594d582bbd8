#include "server/http/browser_guard.h"

#include <absl/strings/match.h>

#include "common/base/socket_owner.h"

namespace hone::server::http {

void require_own_site(const Head& head, bool is_the_page) {
  const std::string site = head.header("sec-fetch-site");
  const std::string origin = head.header("origin");
  // A proxy may have changed the host, so the browser's own word counts first.
  const bool is_own =
      site.empty() ? origin.empty() || absl::EndsWithIgnoreCase(origin, "://" + head.header("host"))
                   : site == "same-origin" || site == "none";
  if (!is_own && !(is_the_page && head.header("sec-fetch-mode") == "navigate"))
    fail(Code::kPermissionDenied, "a page of another site may not call this server");
}

void require_local_name(const Head& head) {
  const std::string host = head.header("host");
  const std::string name = host.substr(0, host.find(':'));
  if (host.starts_with('[') || name.find('.') == std::string::npos || SocketAddress::of(name, 0))
    return;
  fail(Code::kPermissionDenied,
       "a server without tokens answers only to an IP address or to a name without dots, such as "
       "localhost");
}

const Strings& guarding_headers() {
  static const Strings kHeaders = {{"Cache-Control", "no-store"},
                                   {"Content-Security-Policy",
                                    "default-src 'none'; script-src 'self'; style-src 'self'; "
                                    "img-src 'self' data:; connect-src 'self'; "
                                    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
                                    "require-trusted-types-for 'script'"},
                                   {"Cross-Origin-Resource-Policy", "same-origin"},
                                   {"Referrer-Policy", "no-referrer"},
                                   {"X-Content-Type-Options", "nosniff"}};
  return kHeaders;
}

}  // namespace hone::server::http
