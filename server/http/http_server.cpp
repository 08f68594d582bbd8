#include "server/http/http_server.h"

#include <absl/strings/str_replace.h>
#include <netdb.h>

#include "common/base/socket_owner.h"
#include "common/base/stop.h"
#include "server/base/file_limit.h"

namespace hone::server::http {
namespace {

// The library reads a request's head into this much memory, and its body through the rest of it.
constexpr std::intptr_t kBytesAConnection = 128 << 10;
constexpr std::int64_t kMostConnections = 4096;

// Returns the socket, which is the caller's to close, and its port.
std::pair<int, int> open_port(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  const std::string host = absl::StrReplaceAll(address.substr(0, colon), {{"[", ""}, {"]", ""}});
  const addrinfo wanted{.ai_flags = AI_PASSIVE | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (colon == std::string::npos ||
      ::getaddrinfo(host.c_str(), &address[colon + 1], &wanted, &found))
    refuse("--http_listen: {} is not an address of this machine", address);
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, ::freeaddrinfo);

  const Descriptor socket(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (::bind(socket.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0 ||
      ::getsockname(socket.get(), found->ai_addr, &found->ai_addrlen) != 0)
    fail(Code::kUnavailable, "cannot serve HTTP on {}: {}", address, std::strerror(errno));
  return {::dup(socket.get()), SocketAddress::of(found->ai_addr)->port};
}

// Each may have a file open too, and half of all descriptors are left to gRPC and the store.
std::intptr_t most_connections() { return std::min(kMostConnections, raise_file_limit() / 4); }

}  // namespace

HttpServer::HttpServer(Settings settings, std::vector<Route> routes, Authorizer& authorizer,
                       Metrics& metrics)
    : settings_(std::move(settings)),
      routes_(std::move(routes)),
      authorizer_(authorizer),
      metrics_(metrics),
      deadlines_(settings_.patience) {
  const auto [socket, port] = open_port(settings_.address);
  const bool has_tls = !settings_.certificate.empty();
  url_ = fmt::format("{}://{}:{}", has_tls ? "https" : "http",
                     settings_.address.substr(0, settings_.address.rfind(':')), port);

  std::vector<MHD_OptionItem> options = {
      {MHD_OPTION_LISTEN_SOCKET, socket},
      {MHD_OPTION_CONNECTION_LIMIT, most_connections()},
      {MHD_OPTION_CONNECTION_MEMORY_LIMIT, kBytesAConnection},
      {MHD_OPTION_CONNECTION_TIMEOUT, std::lround(settings_.patience.count())}};
  if (has_tls) {
    options.push_back({MHD_OPTION_HTTPS_MEM_CERT, 0, settings_.certificate.data()});
    options.push_back({MHD_OPTION_HTTPS_MEM_KEY, 0, settings_.key.data()});
    static std::string versions = "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1";
    options.push_back({MHD_OPTION_HTTPS_PRIORITIES, 0, versions.data()});
  }
  if (!settings_.authority.empty())
    options.push_back({MHD_OPTION_HTTPS_MEM_TRUST, 0, settings_.authority.data()});
  options.push_back({MHD_OPTION_END});

  const MHD_AccessHandlerCallback on_request =
      [](void* self, MHD_Connection* connection, const char* path, const char* method, const char*,
         const char* data, std::size_t* size, void** state) {
        return static_cast<HttpServer*>(self)->advance(connection, path, method,
                                                       {data, std::exchange(*size, 0)}, *state);
      };
  const MHD_RequestCompletedCallback on_end = [](void* self, MHD_Connection* connection,
                                                 void** state, MHD_RequestTerminationCode) {
    static_cast<HttpServer*>(self)->finish(connection, *state);
  };
  const MHD_NotifyConnectionCallback on_connection =
      [](void* self, MHD_Connection* connection, void**, MHD_ConnectionNotificationCode news) {
        Deadlines& deadlines = static_cast<HttpServer*>(self)->deadlines_;
        news == MHD_CONNECTION_NOTIFY_STARTED ? deadlines.start(socket_of(connection))
                                              : deadlines.stop(socket_of(connection));
      };
  const unsigned flags = MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD |
                         MHD_USE_ITC | (has_tls ? MHD_USE_TLS : 0);
  daemon_.reset(MHD_start_daemon(flags, 0, nullptr, nullptr, on_request, this, MHD_OPTION_ARRAY,
                                 options.data(), MHD_OPTION_NOTIFY_COMPLETED, on_end, this,
                                 MHD_OPTION_NOTIFY_CONNECTION, on_connection, this,
                                 MHD_OPTION_END));
  if (!daemon_) fail(Code::kInternal, "cannot serve HTTP on {}", settings_.address);
}

// The library calls with the head, with each piece of the body, and once more.
MHD_Result HttpServer::advance(MHD_Connection* connection, const char* path, const char* method,
                               std::string_view bytes, void*& state) {
  const int socket = socket_of(connection);
  auto* exchange = static_cast<Exchange*>(state);
  if (!exchange) {
    state = exchange = new Exchange({routes_, authorizer_, !settings_.authority.empty()},
                                    connection, method, path);
    ++requests_;
    deadlines_.start(socket);
    return exchange->is_hopeless() ? exchange->respond() : MHD_YES;
  }
  if (!bytes.empty()) {
    exchange->receive(bytes);
    deadlines_.credit(socket, bytes.size());
    return exchange->is_hopeless() ? MHD_NO : MHD_YES;
  }
  deadlines_.stop(socket);
  return exchange->respond();
}

void HttpServer::finish(MHD_Connection* connection, void*& state) {
  const std::unique_ptr<Exchange> exchange(static_cast<Exchange*>(std::exchange(state, nullptr)));
  deadlines_.start(socket_of(connection));
  if (!exchange) return;
  metrics_.observe_request(exchange->route_name(), exchange->status(), exchange->seconds());
  --requests_;
}

// The library may still be looking at the socket, so that is shut but stays open.
void HttpServer::drain(Seconds longest) {
  port_ = Descriptor(MHD_quiesce_daemon(daemon_.get()));
  ::shutdown(port_.get(), SHUT_RDWR);
  for (const Stopwatch watch; requests_ > 0 && watch.seconds() < longest.count();)
    sleep_for(Seconds(0.02), {});
}

}  // namespace hone::server::http
