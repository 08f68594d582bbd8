// What the handlers of HTTP requests are given, and give back. They know no HTTP library.
#pragma once

#include "common/base/json.h"
#include "server/service/user_files.h"

namespace hone::server::http {

using Strings = std::map<std::string, std::string>;

// An error of which OpenAI's object says more than a Code does.
struct ApiError : Error {
  ApiError(int status, const std::string& message, std::string parameter = "",
           std::string name = "")
      : Error(Code::kInvalidArgument, message),
        status(status),
        parameter(std::move(parameter)),
        name(std::move(name)) {}
  // Of any exception.
  static ApiError of(const std::exception& exception);
  Json to_json() const;

  int status;
  std::string parameter;
  // Its `code`, such as `model_not_found`.
  std::string name;
};

// The head of a request.
struct Head {
  // Empty if there is none. Names are in lower case.
  std::string header(const std::string& name) const {
    return headers.contains(name) ? headers.at(name) : "";
  }

  std::string method;
  std::string path;
  Strings query;
  Strings headers;
  // What stands for the route's `{}`.
  std::string id;
};

struct Request {
  // An object; an empty one for no body.
  Json json() const;

  Head head;
  // Unset for a route that anyone may call.
  std::optional<Call> admitted;
  const Call& call() const { return *admitted; }
  std::string body;
  // Of a form: its short fields, and its one file with that one's name.
  Strings fields;
  std::optional<IncomingFile> file;
  std::string file_name;
};

struct Response {
  Response() = default;
  Response(const Json& json) : body(json.dump(-1, ' ', false, Json::error_handler_t::replace)) {}
  Response(std::string type, std::string text) : type(std::move(type)), body(std::move(text)) {}
  // If `stream` throws, the connection is cut. None of its chunks is empty.
  Response(std::string type, Chunks stream, std::optional<std::int64_t> size = {})
      : type(std::move(type)), stream(std::move(stream)), size(size) {}

  int status = 200;
  std::string type = "application/json";
  Strings headers;
  std::string body;
  Chunks stream;
  std::optional<std::int64_t> size;
};

struct Route {
  std::string name() const { return method + " " + pattern; }

  std::string method;
  // A path, in which one `{}` may stand for a segment; or a last `{*}` for any number of them.
  std::string pattern;
  // Its row in the Authorizer's table; empty if anyone may call it.
  std::string action;
  std::function<Response(Request&)> handle;
  // If set, the body is a form, and this is its field with a file.
  std::string file_field;
  // If set, it finds the caller's secret, in place of the `authorization` header.
  std::function<std::string(const Head&)> find_secret;
};

// Sets the head's `id`. Throws if no route has the path, or the method.
const Route& find_route(const std::vector<Route>& routes, Head& head);

// The number in an id such as `file-12`. Throws Code::kNotFound for other text.
std::int64_t number_in(const std::string& id, const std::string& prefix);

}  // namespace hone::server::http
