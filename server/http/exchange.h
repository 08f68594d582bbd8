#pragma once

#include <microhttpd.h>

#include "common/base/stopwatch.h"
#include "server/http/route.h"

namespace hone::server::http {

// The name in the metrics of a request that has no route.
inline constexpr const char* kNoRoute = "other";

// One request on one of the library's connections, from its head to the end of its response. No
// exception leaves it.
class Exchange {
 public:
  struct Setting {
    const std::vector<Route>& routes;
    Authorizer& authorizer;
    bool needs_certificate;
  };

  // Finds the route, and admits the caller.
  Exchange(const Setting& setting, MHD_Connection* connection, const char* method,
           const char* path);

  // Whether it has failed, and the rest of its body is too long to be waited for.
  bool is_hopeless() const;
  void receive(std::string_view bytes);
  MHD_Result respond();

  std::string route_name() const { return route_ ? route_->name() : kNoRoute; }
  int status() const { return status_; }
  double seconds() const { return watch_.seconds(); }

 private:
  void attempt(const std::function<void()>& work);
  void admit(const Setting& setting);
  void expect_body();
  void take_field(const char* name, const char* file_name, std::uint64_t offset,
                  std::string_view bytes);
  ssize_t read_stream(std::span<char> room);

  MHD_Connection* connection_;
  Stopwatch watch_;
  const Route* route_ = nullptr;
  Request request_;
  std::int64_t declared_bytes_ = 0;
  std::int64_t discarded_bytes_ = 0;
  std::unique_ptr<MHD_PostProcessor, MHD_Result (*)(MHD_PostProcessor*)> form_{
      nullptr, MHD_destroy_post_processor};
  std::optional<ApiError> failure_;
  // The client has left, until there is a response.
  int status_ = 499;
  Response response_;
  std::string chunk_;
  std::size_t chunk_sent_ = 0;
};

int socket_of(MHD_Connection* connection);

}  // namespace hone::server::http
