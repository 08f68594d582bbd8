#pragma once

#include <grpcpp/grpcpp.h>

#include <functional>
#include <map>
#include <mutex>

#include "server/api/metrics.h"
#include "server/tokens.h"

namespace hone::server {

// The RPC boundary. Every call passes it, and no exception does. It finds the caller, checks their
// role against one table, bounds their streams and times the call. Its arguments must outlive it.
class Authorizer {
 public:
  // With `own_account_only`, it admits only the sockets of this process's account, and none until
  // it is told the loopback address that the server listens at.
  Authorizer(const Tokens& tokens, Metrics& metrics, int most_streams_a_user,
             bool own_account_only);
  void listen_at(const std::string& host, int port);

  // `method` is the RPC's name, which is the handler's `__func__`.
  grpc::Status serve(grpc::ServerContext* context, const std::string& method,
                     const std::function<void(const Caller&)>& handler);

  // For a call that lasts. Throws once the client has left or its token has been revoked.
  void require_present(grpc::ServerContext* context, const Caller& caller) const;

 private:
  class Stream;

  void require_own_account(const std::string& peer);

  const Tokens& tokens_;
  Metrics& metrics_;
  int most_streams_;
  bool own_account_only_;
  std::mutex mutex_;
  std::string host_;
  int port_ = 0;
  std::map<std::string, int> streams_;
};

}  // namespace hone::server
