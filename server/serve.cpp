#include "server/serve.h"

#include <absl/cleanup/cleanup.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <malloc.h>
#include <prometheus/exposer.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <regex>
#include <thread>

#include "common/base/health_file.h"
#include "common/base/limits.h"
#include "common/base/stop.h"
#include "server/admin/admin.h"
#include "server/base/file_limit.h"
#include "server/chores.h"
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
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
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

Options options_of(const Flags& flags, Metrics& metrics) {
  return {
      .lease = Seconds(flags.lease_seconds),
      .stall = Seconds(flags.stall_seconds > 0 ? flags.stall_seconds : 10 * flags.lease_seconds),
      .most_crashes = flags.max_attempts,
      .most_bytes_a_user = flags.max_user_storage,
      .most_streams_a_user = flags.max_user_streams,
      .chat_idle = Seconds(flags.chat_idle_seconds),
      .chat_wait = Seconds(flags.chat_wait_seconds),
      .secret_key_file = flags.secret_key_file,
      .observer = [&metrics](const JobNews& news) {
        metrics.observe(news);
        log_state_changes(news);
      }};
}

// Users who have TLS to the server must not send their files in the clear.
BucketBlobs::SignedUrls choose_signed_urls(const Flags& flags, bool has_tls) {
  using enum BucketBlobs::SignedUrls;
  if (flags.signed_urls == "never") return kNever;
  return flags.signed_urls == "auto" && has_tls ? kOnlyWithTls : kAlways;
}

}  // namespace

Location location_of(const Flags& flags) {
  return {flags.data_dir, flags.database, flags.blob_store, flags.database_connections};
}

void serve(const Flags& flags) {
  const std::stop_token stop = stop_on_signal();
  // All that was acknowledged is on disk, so SIGALRM may end a server that is stuck.
  const std::stop_callback last_resort(stop,
                                       [&] { ::alarm(std::lround(flags.stop_seconds) + 10); });
  raise_file_limit();
  // Otherwise each thread's heap would keep the room of the parts that it has sent to a bucket.
  if (!flags.blob_store.empty()) {
    ::mallopt(M_MMAP_THRESHOLD, 2 << 20);
    ::mallopt(M_TRIM_THRESHOLD, 2 << 20);
  }
  const rpc::Credentials credentials = rpc::Credentials::read(flags.credentials);
  if (!credentials.certificate.empty()) check_key_pair(credentials);
  const auto security = choose_security(flags, credentials);
  const fs::path folder = fs::absolute(make_private_folder(flags.data_dir));
  const File lock = File::for_reading(folder);
  if (!lock.try_lock()) refuse("another server is using {}", flags.data_dir);

  Metrics metrics;
  Location location = location_of(flags);
  location.folder = folder;
  location.signed_urls = choose_signed_urls(flags, !credentials.certificate.empty());
  ServerState server(location, options_of(flags, metrics));
  // It is no longer a backup, which the next one may replace.
  fs::remove(folder / kBackupMark);
  if (flags.blob_store.empty()) warn_of_unknown_blobs(server.store, server.blobs);
  if (!flags.database.empty() || !flags.blob_store.empty()) {
    spdlog::info("jobs are in {}, and files in {}",
                 server.store.read([](Tables& tables) { return tables.database.name(); }),
                 server.blobs.name());
  }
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

  const Chores chores(server, flags.keep_days, [&](bool is_healthy) {
    rpc_server->GetHealthCheckService()->SetServingStatus(is_healthy && !stop.stop_requested());
  });
  while (sleep_for(1h, stop)) continue;
  spdlog::info("stopping");
  // A client of gRPC's tries again elsewhere, but one of HTTP's may not. A chat needs the workers'
  // calls.
  if (http_server) http_server->drain(Seconds(flags.stop_seconds));
  server.bus.close();
  rpc_server->Shutdown(std::chrono::system_clock::now() + 1s);
}

}  // namespace hone::server
