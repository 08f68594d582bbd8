#pragma once

#include <grpcpp/grpcpp.h>

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>

#include "common/error.h"

namespace hone::rpc {

inline constexpr const char* kDefaultAddress = "127.0.0.1:7373";
// Both ends must agree on this, or the server takes a quiet stream's pings for abuse.
inline constexpr int kKeepaliveMs = 30'000;
// A manifest or a batch of prompts can be larger than gRPC's 4 MiB.
inline constexpr int kMaxMessageBytes = 64 << 20;

// A link to hone-server over which every call is repeated while the server is away. Cheap to copy,
// and safe to share between threads.
class Connection {
 public:
  using Seconds = std::chrono::duration<double>;
  // One try of a call. It runs `progressed` if it got somewhere, which renews the patience.
  using Try = std::function<grpc::Status(grpc::ClientContext&, const std::function<void()>&)>;

  // Gives up on a server that has been away for `patience`; without one, never.
  Connection(std::string address, std::optional<Seconds> patience);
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
  std::string address_;
  std::optional<Seconds> patience_;
  std::shared_ptr<grpc::Channel> channel_;
};

}  // namespace hone::rpc
