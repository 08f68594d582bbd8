#pragma once

#include <grpcpp/grpcpp.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>

#include "common/base/error.h"
#include "common/rpc/credentials.h"

namespace hone::rpc {

inline constexpr const char* kDefaultAddress = "127.0.0.1:7373";
// Both ends must agree on this, or the server takes a quiet stream's pings for abuse.
inline constexpr int kKeepaliveMs = 30'000;
// Each report of a worker is a synced commit on the server, so fast steps are sent together.
inline constexpr std::chrono::milliseconds kPauseBetweenReports{40};

// For a program to call before anything else of gRPC, whose log then goes to ours at the level
// debug.
void set_up_grpc();

// A link to hone-server over which every call is repeated while the server is away. Cheap to copy,
// and safe to share between threads.
class Connection {
 public:
  using Seconds = std::chrono::duration<double>;
  // One try of a call. It runs `progressed` if it got somewhere, which renews the patience.
  using Try = std::function<grpc::Status(grpc::ClientContext&, const std::function<void()>&)>;

  // Gives up on a server that has been away for `patience`; without one, never. It uses TLS if the
  // credentials hold a certificate, and also rather than send a token off this machine in the
  // clear.
  Connection(std::string address, const Credentials& credentials, std::optional<Seconds> patience);
  Connection with_patience(std::optional<Seconds> patience) const;

  const std::shared_ptr<grpc::Channel>& channel() const { return channel_; }

  // Throws the call's error, Code::kUnavailable when patience ends, or Code::kCancelled on a stop.
  void repeat(const Try& attempt, const std::stop_token& stop) const;

  template <class Stub, class Request, class Response>
  Response call(Stub& stub,
                grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                const Request& request, const std::stop_token& stop = {}) const {
    Response response;
    const auto attempt = [&](grpc::ClientContext& context, const auto& /*progressed*/) {
      context.set_deadline(std::chrono::system_clock::now() + std::chrono::seconds(30));
      return (stub.*method)(&context, request, &response);
    };
    repeat(attempt, stop);
    return response;
  }

 private:
  std::string explain_silence(const grpc::Status& status) const;

  std::string address_;
  std::string token_;
  bool uses_tls_;
  std::optional<Seconds> patience_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace hone::rpc
