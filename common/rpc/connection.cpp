#include "common/rpc/connection.h"

#include <spdlog/spdlog.h>

#include "common/stop.h"

namespace hone::rpc {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

Connection::Connection(std::string address, std::optional<Seconds> patience)
    : address_(std::move(address)), patience_(patience) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // An error's text travels as metadata, and a list of problems can be long.
  arguments.SetInt(GRPC_ARG_MAX_METADATA_SIZE, 1 << 20);
  // A proxy that is set for the Hub is not the way to the server.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  channel_ = grpc::CreateCustomChannel(address_, grpc::InsecureChannelCredentials(), arguments);
}

Connection Connection::with_patience(std::optional<Seconds> patience) const {
  Connection copy = *this;
  copy.patience_ = patience;
  return copy;
}

void Connection::repeat(const Try& attempt, const std::stop_token& stop) const {
  std::optional<Clock::time_point> away_since;
  bool warned = false;
  const auto progressed = [&] {
    away_since.reset();
    warned = false;
  };
  for (;;) {
    throw_if_stopped(stop);
    grpc::ClientContext context;
    const std::stop_callback cancel(stop, [&] { context.TryCancel(); });
    const grpc::Status status = attempt(context, progressed);
    if (status.ok()) return;
    throw_if_stopped(stop);

    // CANCELLED is how a call ends when the server stops under it.
    const grpc::StatusCode code = status.error_code();
    if (code != grpc::UNAVAILABLE && code != grpc::DEADLINE_EXCEEDED && code != grpc::CANCELLED) {
      throw Error(static_cast<Code>(code), status.error_message());
    }
    if (!away_since) away_since = Clock::now();
    const auto away = Clock::now() - *away_since;
    if (patience_ && away >= *patience_) {
      fail(Code::kUnavailable,
           "no server answers at {}; start hone-server, or name one with --server or HONE_SERVER",
           address_);
    }
    if (away > 5s && !std::exchange(warned, true)) {
      spdlog::warn("waiting for the server at {}", address_);
    }
    // gRPC gets on with a new connection only while a thread waits on the channel; a plain sleep
    // would leave that to a timer of 5 s, which can be longer than a lease.
    channel_->WaitForConnected(std::chrono::system_clock::now() + 200ms);
    sleep_for(10ms, stop);
  }
}

}  // namespace hone::rpc
