// The gRPC face of the server, which only translates.
#pragma once

#include <grpcpp/grpcpp.h>

#include "server/monitoring/metrics.h"
#include "server/service/authorizer.h"

namespace hone::server {

// No exception passes it. Its arguments must outlive it.
class GrpcFront {
 public:
  GrpcFront(Authorizer& authorizer, Metrics& metrics)
      : authorizer_(authorizer), metrics_(metrics) {}

  // It must outlive them.
  std::vector<std::unique_ptr<grpc::Service>> make_services();
  // A server without tokens admits nobody over TCP before this.
  void listen_at(const std::string& host, int port);

  // `method` is the RPC's name, which is the handler's `__func__`.
  grpc::Status serve(grpc::ServerContext* context, const std::string& method,
                     const std::function<void(const Call&)>& handler);

 private:
  bool is_own_account(const std::string& peer);

  Authorizer& authorizer_;
  Metrics& metrics_;
  std::mutex mutex_;
  std::string host_;
  int port_ = 0;
};

}  // namespace hone::server
