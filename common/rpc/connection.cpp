#include "common/rpc/connection.h"

#include <absl/synchronization/mutex.h>
#include <grpc/support/log.h>
#include <spdlog/spdlog.h>

#include "common/base/stop.h"

namespace hone::rpc {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

void set_up_grpc() {
  // Debian builds Abseil with this debugging aid on, which puts every lock of gRPC's behind one
  // more.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  gpr_set_log_function([](gpr_log_func_args* entry) { spdlog::debug("gRPC: {}", entry->message); });
}

Connection::Connection(std::string address, const Credentials& credentials,
                       std::optional<Seconds> patience)
    : address_(std::move(address)),
      token_(credentials.token),
      uses_tls_(!credentials.authority.empty() || !credentials.certificate.empty() ||
                (!token_.empty() && !is_local(address_))),
      patience_(patience) {
  if (address_.starts_with("http://") || address_.starts_with("https://"))
    refuse("a server's address is HOST:PORT, not the URL {}", address_);
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // An error's text travels as metadata, and a list of problems can be long.
  arguments.SetInt(GRPC_ARG_MAX_METADATA_SIZE, 1 << 20);
  // Each Connection has a socket of its own, and so its own share of it and its own reconnects.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A proxy that is set for the Hub is not the way to the server.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetMaxReceiveMessageSize(-1);
  const auto security =
      uses_tls_
          ? grpc::SslCredentials({credentials.authority, credentials.key, credentials.certificate})
          : grpc::InsecureChannelCredentials();
  channel_ = grpc::CreateCustomChannel(address_, security, arguments);
}

// To gRPC, a handshake that fails is a server that is not there.
std::string Connection::explain_silence(const grpc::Status& status) const {
  const std::string& detail = status.error_message();
  const bool nobody_listens = detail.find("Connection refused") != std::string::npos ||
                              detail.find("No such file") != std::string::npos;
  if (nobody_listens) {
    return fmt::format(
        "no server answers at {}; start hone-server, or name one with --server or HONE_SERVER",
        address_);
  }
  return fmt::format("no server answers at {} {} ({})", address_,
                     uses_tls_ ? "over TLS; its certificate must name that host and be signed by "
                                 "ca.crt, and it may want one of ours"
                               : "without TLS; if it uses TLS, pass --credentials",
                     detail);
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
    if (!token_.empty()) context.AddMetadata("authorization", "Bearer " + token_);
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
      fail(Code::kUnavailable, "{}", explain_silence(status));
    }
    if (away > 5s && !std::exchange(warned, true)) {
      spdlog::warn("still trying: {}", explain_silence(status));
    }
    // gRPC gets on with a new connection only while a thread waits on the channel; a plain sleep
    // would leave that to a timer of 5 s, which can be longer than a lease.
    channel_->WaitForConnected(std::chrono::system_clock::now() + 200ms);
    sleep_for(10ms, stop);
  }
}

}  // namespace hone::rpc
