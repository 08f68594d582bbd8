#include "server/serve.h"

#include <absl/cleanup/cleanup.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <prometheus/exposer.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <regex>
#include <thread>

#include "common/base/health_file.h"
#include "common/base/limits.h"
#include "common/base/stop.h"
#include "server/admin/admin.h"
#include "server/grpc/services.h"
#include "server/http/http_server.h"
#include "server/http/openai/routes.h"
#include "server/http/page/routes.h"
#include "server/service/dispatcher.h"
#include "server/service/sweeper.h"

namespace hone::server {
namespace {

using namespace std::chrono_literals;

std::string host_of(const std::string& address) { return address.substr(0, address.rfind(':')); }

std::shared_ptr<grpc::ServerCredentials> choose_security(const Flags& flags,
                                                         const rpc::Credentials& ours) {
  if (flags.mutual_tls && (ours.certificate.empty() || ours.authority.empty())) {
    refuse("--mutual_tls needs tls.crt, tls.key and ca.crt in --credentials");
  }
  if (ours.certificate.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      flags.mutual_tls ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                       : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
  options.pem_root_certs = ours.authority;
  options.pem_key_cert_pairs.push_back({ours.key, ours.certificate});
  return grpc::SslServerCredentials(options);
}

// Returns how the server is protected, for its log.
std::string check_protection(const Flags& flags, const std::string& address, bool has_tls,
                             bool has_tokens) {
  if (!rpc::is_local(address) && !flags.insecure && !(has_tls && has_tokens)) {
    refuse(
        "{} can be reached from other machines, so it needs TLS and tokens, and has {}: make them "
        "with "
        "`hone-server init` and pass --credentials, or pass --insecure",
        address, has_tls ? "no tokens" : (has_tokens ? "no TLS" : "neither"));
  }
  const char* tls = flags.mutual_tls ? "with mutual TLS" : "with TLS";
  return fmt::format("{} and {}", has_tls ? tls : "without encryption",
                     has_tokens       ? "only to those with a token"
                     : flags.insecure ? "open to whoever reaches it"
                                      : "only to this account");
}

std::unique_ptr<grpc::Server> start_grpc(const std::string& address,
                                         const std::shared_ptr<grpc::ServerCredentials>& security,
                                         const std::string& protection,
                                         std::span<const std::unique_ptr<grpc::Service>> services,
                                         GrpcFront& front) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  // Otherwise a second server would share the port in silence.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             rpc::kKeepaliveMs / 2);
  // A client that has vanished must not keep its streams.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 10 * rpc::kKeepaliveMs);
  // gRPC would otherwise end a thread after nearly every call, and start one for the next.
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, 256);
  builder.SetMaxReceiveMessageSize(limits::kRequestBytes);
  int port = 0;
  builder.AddListeningPort(address, security, &port);
  for (const auto& service : services) builder.RegisterService(service.get());
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server) {
    refuse("cannot listen on {}: is it taken, or not an address of this machine?", address);
  }
  front.listen_at(host_of(address), port);
  spdlog::info(
      "listening on {}, {}",
      address.starts_with("unix:") ? address : fmt::format("{}:{}", host_of(address), port),
      protection);
  return server;
}

std::unique_ptr<prometheus::Exposer> start_metrics(
    const std::string& address, const std::shared_ptr<prometheus::Collectable>& collectable) {
  if (address.empty() || address == "none") return nullptr;
  try {
    auto exposer = std::make_unique<prometheus::Exposer>(address);
    exposer->RegisterCollectable(collectable);
    spdlog::info("metrics on http://{}:{}/metrics", host_of(address),
                 exposer->GetListeningPorts().at(0));
    return exposer;
  } catch (const std::exception&) {
    refuse("cannot serve metrics on {}: is it taken? See --metrics_listen", address);
  }
}

std::vector<http::Route> all_routes(const ServerState& server) {
  std::vector<http::Route> routes;
  for (const auto& some : {http::file_routes(), http::fine_tuning_routes(), http::model_routes(),
                           http::chat_routes(), http::asset_routes(), http::page_api_routes(),
                           http::chart_routes(), http::download_routes(server.secret_key)})
    routes.insert(routes.end(), some.begin(), some.end());
  return routes;
}

std::unique_ptr<http::HttpServer> start_http(const Flags& flags,
                                             const rpc::Credentials& credentials,
                                             std::vector<http::Route> routes,
                                             Authorizer& authorizer, Metrics& metrics) try {
  const std::string address = flags.http_listen.value_or(kDefaultHttpAddress);
  if (address.empty() || address == "none") return nullptr;
  if (!std::regex_match(address, std::regex(R"(.+:\d{1,5})")))
    refuse("--http_listen: '{}' is neither HOST:PORT nor none", address);
  check_protection(flags, address, !credentials.certificate.empty(), !authorizer.is_open());
  auto started = std::make_unique<http::HttpServer>(
      http::HttpServer::Settings{address, credentials.certificate, credentials.key,
                                 flags.mutual_tls ? credentials.authority : "",
                                 Seconds(flags.http_timeout_seconds)},
      std::move(routes), authorizer, metrics);
  spdlog::info("the web page is at {0}/ and OpenAI's API at {0}/v1", started->url());
  return started;
} catch (const Error& error) {
  if (error.code() != Code::kUnavailable) throw;
  if (flags.http_listen) refuse("{}", error.what());
  spdlog::warn("{}; there is no web page, unless --http_listen names another port", error.what());
  return nullptr;
}

void log_state_changes(const JobNews& news) {
  for (const v1::Event& event : news.events) {
    if (!event.has_state_change()) continue;
    const auto& change = event.state_change();
    spdlog::info("{} is {}{}{}", news.job.name(), v1::Job::State_Name(change.state()),
                 change.reason().empty() ? "" : ": ", change.reason());
  }
}

// A chore that keeps failing in one way is logged once.
void repeat(Seconds pause, const std::stop_token& stop, const std::function<void()>& chore) {
  std::string last_failure;
  do {
    try {
      chore();
      last_failure.clear();
    } catch (const std::exception& error) {
      if (std::exchange(last_failure, error.what()) != error.what())
        spdlog::error("{}", error.what());
    }
  } while (sleep_for(pause, stop));
}

void keep_tidy(ServerState& server, double keep_days, const std::stop_token& stop) {
  const auto keep_jobs = keep_days > 0 ? std::optional<Seconds>(keep_days * 24h) : std::nullopt;
  const double interval = std::min(keep_jobs.value_or(1h), Seconds(1h)).count();
  std::optional<Stopwatch> since_thorough;
  repeat(250ms, stop, [&] {
    if (since_thorough && since_thorough->seconds() < interval) return sweep_released(server);
    since_thorough.emplace();
    sweep_all(server, std::chrono::system_clock::now(), keep_jobs);
  });
}

void watch_leases(ServerState& server, const HealthFile& health_file, const std::stop_token& stop) {
  Stopwatch since_look;
  repeat(100ms, stop, [&] {
    // It was the server that was away, as when its process was suspended.
    if (std::exchange(since_look, {}).seconds() > server.options.lease.count() / 2)
      server.fleet.renew_all();
    // A server whose store is stuck must not look healthy.
    server.store.read([&](Tables&) { health_file.beat(); });
    supervise_leases(server);
  });
}

// gRPC's health service says what `hone-server health` does.
void report_health(grpc::Server& server, const fs::path& folder, const std::stop_token& stop) {
  repeat(1s, stop, [&] {
    bool is_healthy = false;
    const absl::Cleanup report = [&] {
      server.GetHealthCheckService()->SetServingStatus(is_healthy);
    };
    HealthFile::check(folder);
    is_healthy = true;
  });
}

}  // namespace

void serve(const Flags& flags) {
  const std::stop_token stop = stop_on_signal();
  // All that was acknowledged is on disk, so SIGALRM may end a server that is stuck.
  const std::stop_callback last_resort(stop, [] { ::alarm(20); });
  const rpc::Credentials credentials = rpc::Credentials::read(flags.credentials);
  if (!credentials.certificate.empty()) check_key_pair(credentials);
  const auto security = choose_security(flags, credentials);
  const fs::path folder = fs::absolute(make_private_folder(flags.data_dir));
  const File lock = File::for_reading(folder);
  if (!lock.try_lock()) refuse("another server is using {}", flags.data_dir);

  Metrics metrics;
  const double stall_seconds =
      flags.stall_seconds > 0 ? flags.stall_seconds : 10 * flags.lease_seconds;
  ServerState server(folder, {.lease = Seconds(flags.lease_seconds),
                              .stall = Seconds(stall_seconds),
                              .most_crashes = flags.max_attempts,
                              .most_bytes_a_user = flags.max_user_storage,
                              .most_streams_a_user = flags.max_user_streams,
                              .chat_idle = Seconds(flags.chat_idle_seconds),
                              .chat_wait = Seconds(flags.chat_wait_seconds),
                              .secret_key_file = flags.secret_key_file,
                              .observer = [&](const JobNews& news) {
                                metrics.observe(news);
                                log_state_changes(news);
                              }});
  warn_of_unknown_blobs(server.blobs, [&] {
    return server.store.read([](Tables& tables) { return tables.references.all_known(); });
  });
  for (const v1::CreateTokenRequest& first : read_first_tokens(flags.credentials))
    server.tokens.create(first);
  const std::string protection = check_protection(
      flags, flags.listen, !credentials.certificate.empty(), !server.tokens.is_open());

  Authorizer authorizer(server, flags.insecure);
  GrpcFront front(authorizer, metrics);
  const auto services = front.make_services();
  std::vector<http::Route> routes = all_routes(server);
  for (const http::Route& route : routes) metrics.declare_route(route.name());
  metrics.declare_route(http::kNoRoute);
  const auto collectable = metrics.collectable(server);
  const auto exposer = start_metrics(flags.metrics_listen, collectable);
  const auto http_server = start_http(flags, credentials, std::move(routes), authorizer, metrics);
  const auto rpc_server = start_grpc(flags.listen, security, protection, services, front);

  const HealthFile health_file(folder);
  const std::jthread health([&] { report_health(*rpc_server, folder, stop); });
  const std::jthread sweeper([&] { keep_tidy(server, flags.keep_days, stop); });
  watch_leases(server, health_file, stop);
  spdlog::info("stopping");
  server.notifier.close();
  rpc_server->Shutdown(std::chrono::system_clock::now() + 1s);
}

}  // namespace hone::server
