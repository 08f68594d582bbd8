#pragma once

#include <grpcpp/grpcpp.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <string>
#include <typeindex>

#include "common/base/error.h"
#include "common/base/stopwatch.h"
#include "common/rpc/credentials.h"

namespace hone::rpc {

inline constexpr const char* kDefaultAddress = "127.0.0.1:7373";
// Both ends must agree on this, or the server takes a quiet stream's pings for abuse.
inline constexpr int kKeepaliveMs = 30'000;
// Each report of a worker is a synced commit on the server, so fast steps are sent together.
inline constexpr std::chrono::milliseconds kPauseBetweenReports{60};

// For a program to call before anything else of gRPC, whose log then goes to ours at the level
// debug.
void set_up_grpc();

// The trailing metadata by which a server marks an error as its own, and not one of the network.
inline constexpr const char* kAnsweredKey = "hone-answered";

// A link to one hone-server, or to whichever of several answers. Every call is repeated while they
// are away. Cheap to copy, and safe to share between threads.
class Connection {
 public:
  using Seconds = std::chrono::duration<double>;

  // One server's stubs, each made when it is first needed.
  class Stubs {
   public:
    explicit Stubs(std::shared_ptr<grpc::Channel> to) : channel(std::move(to)) {}

    template <class Stub>
    Stub& get() {
      const std::lock_guard lock(mutex_);
      std::shared_ptr<void>& made = by_type_[typeid(Stub)];
      if (!made) made = std::make_shared<Stub>(channel);
      return *static_cast<Stub*>(made.get());
    }

    const std::shared_ptr<grpc::Channel> channel;

   private:
    std::mutex mutex_;
    std::map<std::type_index, std::shared_ptr<void>> by_type_;
  };

  // One try of a call.
  struct Attempt {
    grpc::ClientContext context;
    Stubs& stubs;
    // To be run if it gets somewhere, which renews the patience.
    std::function<void()> progressed;
  };

  // `addresses` are divided by commas. Gives up on servers that have been away for `patience`;
  // without one, never. It uses TLS if the credentials hold a certificate, and also rather than
  // send a token off this machine in the clear.
  Connection(const std::string& addresses, const Credentials& credentials,
             std::optional<Seconds> patience);

  Connection with_patience(std::optional<Seconds> patience) const;
  // A call that has not been answered by then is made anew, at another server if there is one.
  Connection with_failover_after(Seconds deadline) const;

  // Throws the call's error, Code::kUnavailable when patience ends, or Code::kCancelled on a stop.
  void repeat(const std::function<grpc::Status(Attempt&)>& run, const std::stop_token& stop) const;

  template <class Stub, class Request, class Response>
  Response call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                const Request& request, const std::stop_token& stop = {}) const {
    Response response;
    const auto run = [&](Attempt& attempt) {
      attempt.context.set_deadline(std::chrono::system_clock::now() + deadline_);
      return (attempt.stubs.get<Stub>().*method)(&attempt.context, request, &response);
    };
    repeat(run, stop);
    return response;
  }

 private:
  class Server {
   public:
    Server(std::string address, const Credentials& credentials);

    bool uses_tls() const { return uses_tls_; }
    std::shared_ptr<Stubs> stubs() const;
    // The address may be a load balancer's, which has other servers than the one that fails.
    void connect_anew();

   private:
    std::string address_;
    Credentials credentials_;
    bool uses_tls_;
    mutable std::mutex mutex_;
    std::shared_ptr<Stubs> stubs_;
    Stopwatch since_connected_;
  };
  struct Servers {
    std::deque<Server> all;
    // Calls stay with one until it fails them.
    std::atomic<std::size_t> current;
  };

  std::size_t choose_server(const std::stop_token& stop) const;
  std::string explain_silence(const Server& server, const std::string& detail) const;

  std::string addresses_;
  std::string token_;
  std::optional<Seconds> patience_;
  std::chrono::milliseconds deadline_{30'000};
  std::shared_ptr<Servers> servers_ = std::make_shared<Servers>();
};

}  // namespace hone::rpc
