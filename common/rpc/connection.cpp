#include "common/rpc/connection.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <absl/synchronization/mutex.h>
#include <grpc/support/log.h>
#include <spdlog/spdlog.h>

#include <random>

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

namespace {

std::shared_ptr<grpc::Channel> open_channel(const std::string& address,
                                            const Credentials& credentials, bool uses_tls) {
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
  // Connection repeats calls itself, and nothing reads these statistics. Both cost each call time.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  arguments.SetMaxReceiveMessageSize(-1);
  const auto security =
      uses_tls
          ? grpc::SslCredentials({credentials.authority, credentials.key, credentials.certificate})
          : grpc::InsecureChannelCredentials();
  return grpc::CreateCustomChannel(address, security, arguments);
}

// The path of a socket may hold a comma.
std::vector<std::string> split_addresses(const std::string& addresses) {
  if (addresses.starts_with("unix:")) return {addresses};
  std::vector<std::string> all = absl::StrSplit(addresses, ',', absl::SkipWhitespace());
  if (all.empty()) refuse("a server's address is HOST:PORT, not {:?}", addresses);
  for (std::string& address : all) {
    absl::StripAsciiWhitespace(&address);
    if (address.starts_with("http://") || address.starts_with("https://"))
      refuse("a server's address is HOST:PORT, not the URL {}", address);
  }
  return all;
}

}  // namespace

Connection::Server::Server(std::string address, const Credentials& credentials)
    : address_(std::move(address)),
      credentials_(credentials),
      uses_tls_(!credentials.authority.empty() || !credentials.certificate.empty() ||
                (!credentials.token.empty() && !is_local(address_))),
      stubs_(std::make_shared<Stubs>(open_channel(address_, credentials_, uses_tls_))) {}

std::shared_ptr<Connection::Stubs> Connection::Server::stubs() const {
  const std::lock_guard lock(mutex_);
  return stubs_;
}

// If all the servers fail, a whole fleet must not flood them with handshakes.
void Connection::Server::connect_anew() {
  const std::lock_guard lock(mutex_);
  if (since_connected_.seconds() < 1) return;
  stubs_ = std::make_shared<Stubs>(open_channel(address_, credentials_, uses_tls_));
  since_connected_ = {};
}

Connection::Connection(const std::string& addresses, const Credentials& credentials,
                       std::optional<Seconds> patience)
    : addresses_(addresses), token_(credentials.token), patience_(patience) {
  for (const std::string& address : split_addresses(addresses))
    servers_->all.emplace_back(address, credentials);
  // Callers that have the same list spread over it.
  servers_->current = std::random_device()() % servers_->all.size();
}

// To gRPC, a handshake that fails is a server that is not there.
std::string Connection::explain_silence(const Server& server, const std::string& detail) const {
  const bool nobody_listens = detail.find("Connection refused") != std::string::npos ||
                              detail.find("No such file") != std::string::npos;
  if (nobody_listens) {
    return fmt::format(
        "no server answers at {}; start hone-server, or name one with --server or HONE_SERVER",
        addresses_);
  }
  return fmt::format("no server answers at {} {} ({})", addresses_,
                     server.uses_tls()
                         ? "over TLS; its certificate must name that host and be signed by "
                           "ca.crt, and it may want one of ours"
                         : "without TLS; if it uses TLS, pass --credentials",
                     detail);
}

Connection Connection::with_patience(std::optional<Seconds> patience) const {
  Connection copy = *this;
  copy.patience_ = patience;
  return copy;
}

Connection Connection::with_failover_after(Seconds deadline) const {
  Connection copy = *this;
  copy.deadline_ =
      std::clamp(std::chrono::ceil<std::chrono::milliseconds>(deadline), 1000ms, deadline_);
  return copy;
}

// A host that is switched off refuses nothing, so a call to it would wait out its whole connect.
std::size_t Connection::choose_server(const std::stop_token& stop) const {
  const std::deque<Server>& all = servers_->all;
  for (bool is_connecting = all.size() > 1; std::exchange(is_connecting, false);) {
    for (std::size_t step = 0, first = servers_->current; step < all.size(); ++step) {
      const std::size_t at = (first + step) % all.size();
      const std::shared_ptr<grpc::Channel> channel = all[at].stubs()->channel;
      if (channel->GetState(/*try_to_connect=*/true) == GRPC_CHANNEL_TRANSIENT_FAILURE) continue;
      if (channel->WaitForConnected(std::chrono::system_clock::now() + 100ms))
        return servers_->current = at;
      is_connecting = !stop.stop_requested();
    }
  }
  return servers_->current;
}

void Connection::repeat(const std::function<grpc::Status(Attempt&)>& run,
                        const std::stop_token& stop) const {
  const std::size_t count = servers_->all.size();
  Clock::time_point away_since;
  std::size_t failures = 0;
  bool warned = false;
  const auto progressed = [&] {
    failures = 0;
    warned = false;
  };
  for (;;) {
    std::size_t chosen = choose_server(stop);
    throw_if_stopped(stop);
    Server& server = servers_->all[chosen];
    const std::shared_ptr<Stubs> stubs = server.stubs();
    Attempt attempt{.stubs = *stubs, .progressed = progressed};
    if (!token_.empty()) attempt.context.AddMetadata("authorization", "Bearer " + token_);
    const std::stop_callback cancel(stop, [&] { attempt.context.TryCancel(); });
    const grpc::Status status = run(attempt);
    if (status.ok()) return;
    throw_if_stopped(stop);
    // CANCELLED is how a call ends when the server stops under it.
    const grpc::StatusCode code = status.error_code();
    if (code != grpc::UNAVAILABLE && code != grpc::DEADLINE_EXCEEDED && code != grpc::CANCELLED) {
      throw Error(static_cast<Code>(code), status.error_message());
    }
    const bool has_answered = attempt.context.GetServerTrailingMetadata().contains(kAnsweredKey);
    if (has_answered || code == grpc::DEADLINE_EXCEEDED) server.connect_anew();
    servers_->current.compare_exchange_strong(chosen, (chosen + 1) % count);
    if (failures++ == 0) away_since = Clock::now();
    if (failures % count != 0) continue;

    const std::string reason =
        has_answered ? status.error_message() : explain_silence(server, status.error_message());
    const auto away = Clock::now() - away_since;
    if (patience_ && away >= *patience_) fail(Code::kUnavailable, "{}", reason);
    if (away > 5s && !std::exchange(warned, true)) spdlog::warn("still trying: {}", reason);
    // gRPC gets on with a new connection only while a thread waits on the channel; a plain sleep
    // would leave that to a timer of 5 s, which can be longer than a lease.
    for (const Server& each : servers_->all)
      each.stubs()->channel->WaitForConnected(std::chrono::system_clock::now() +
                                              200ms / std::ssize(servers_->all));
    sleep_for(has_answered ? 200ms : 10ms, stop);
  }
}

}  // namespace hone::rpc
