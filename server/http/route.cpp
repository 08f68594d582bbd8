#include "server/http/route.h"

#include <absl/strings/numbers.h>

namespace hone::server::http {
namespace {

int status_of(Code code) {
  switch (code) {
    case Code::kInvalidArgument:
    case Code::kFailedPrecondition:
      return 400;
    case Code::kUnauthenticated:
      return 401;
    case Code::kPermissionDenied:
      return 403;
    case Code::kNotFound:
      return 404;
    case Code::kAlreadyExists:
    case Code::kAborted:
      return 409;
    case Code::kResourceExhausted:
      return 429;
    case Code::kCancelled:
      return 499;
    case Code::kUnavailable:
      return 503;
    default:
      return 500;
  }
}

// What stands for the pattern's gap, if the path fits.
std::optional<std::string> fit(std::string_view pattern, std::string_view path) {
  const std::size_t gap = pattern.find('{');
  if (gap == std::string_view::npos) return pattern == path ? std::optional("") : std::nullopt;
  const std::string_view after = pattern.substr(pattern.find('}') + 1);
  if (path.size() <= gap + after.size() || !path.starts_with(pattern.substr(0, gap)) ||
      !path.ends_with(after))
    return std::nullopt;
  std::string id(path.substr(gap, path.size() - gap - after.size()));
  if (!pattern.ends_with("{*}") && id.find('/') != std::string::npos) return std::nullopt;
  return id;
}

}  // namespace

ApiError ApiError::of(const std::exception& exception) {
  if (const auto* own = dynamic_cast<const ApiError*>(&exception)) return *own;
  const Error error = to_error(exception);
  return {status_of(error.code()), error.what(), "",
          error.code() == Code::kUnauthenticated ? "invalid_api_key" : ""};
}

Json ApiError::to_json() const {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const char* type = status >= 500   ? "server_error"
                     : status == 429 ? "rate_limit_error"
                                     : "invalid_request_error";
  return {{"error",
           {{"message", what()},
            {"type", type},
            {"param", or_null(parameter)},
            {"code", or_null(name)}}}};
}

Json Request::json() const {
  return body.empty() ? Json::object() : parse_object(body, "the body");
}

const Route& find_route(const std::vector<Route>& routes, Head& head) {
  bool has_path = false;
  for (const Route& route : routes) {
    const std::optional<std::string> id = fit(route.pattern, head.path);
    has_path |= id.has_value();
    if (!id || route.method != head.method) continue;
    head.id = *id;
    return route;
  }
  throw ApiError(has_path ? 405 : 404,
                 fmt::format("Hone does not serve {:.16} {:.200}", head.method, head.path), "",
                 "unknown_url");
}

std::int64_t number_in(const std::string& id, const std::string& prefix) {
  std::int64_t number = 0;
  if (!id.starts_with(prefix) || !absl::SimpleAtoi(id.substr(prefix.size()), &number))
    fail(Code::kNotFound, "there is no {:?}; such an id is like {}12", id, prefix);
  return number;
}

}  // namespace hone::server::http
