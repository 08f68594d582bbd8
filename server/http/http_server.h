#pragma once

#include "server/http/deadlines.h"
#include "server/http/exchange.h"
#include "server/monitoring/metrics.h"

namespace hone::server::http {

// Serves the routes until it goes. Each connection has a thread of its own, so none waits for
// another, and none takes a thread of gRPC's. The authorizer and the metrics must outlive it.
class HttpServer {
 public:
  struct Settings {
    // HOST:PORT
    std::string address;
    // In PEM. Without the first two there is no TLS, and with the last it is mutual.
    std::string certificate;
    std::string key;
    std::string authority;
    // For the head of a request, and for each pause in a body or in the reading of a response.
    Seconds patience;
  };

  // Throws Code::kUnavailable if the address is taken.
  HttpServer(Settings settings, std::vector<Route> routes, Authorizer& authorizer,
             Metrics& metrics);

  // With the port that it got.
  const std::string& url() const { return url_; }

  // Takes no more connections, and waits that long at most for the requests that are under way.
  void drain(Seconds longest);

 private:
  MHD_Result advance(MHD_Connection* connection, const char* path, const char* method,
                     std::string_view bytes, void*& state);
  void finish(MHD_Connection* connection, void*& state);

  Settings settings_;
  std::vector<Route> routes_;
  Authorizer& authorizer_;
  Metrics& metrics_;
  Deadlines deadlines_;
  std::string url_;
  std::atomic<int> requests_ = 0;
  Descriptor port_;
  std::unique_ptr<MHD_Daemon, void (*)(MHD_Daemon*)> daemon_{nullptr, MHD_stop_daemon};
};

}  // namespace hone::server::http
