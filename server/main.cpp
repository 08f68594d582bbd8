#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <prometheus/exposer.h>

#include <regex>

#include "common/program.h"
#include "common/rpc/connection.h"
#include "common/stop.h"
#include "server/metrics.h"
#include "server/services.h"

namespace hone::server {
namespace {

using namespace std::chrono_literals;

struct Flags {
  std::string data_dir = "hone-data";
  std::string listen = rpc::kDefaultAddress;
  std::string metrics_listen = "127.0.0.1:7374";
  double lease_seconds = 60;
  int max_attempts = 3;
  bool insecure = false;
};

bool is_local(const std::string& address) {
  static const std::regex kLocal(R"(unix:.*|(localhost|127(\.\d+){3}|\[::1\]):\d+)");
  return std::regex_match(address, kLocal);
}

std::unique_ptr<grpc::Server> start_grpc(const std::string& address,
                                         const std::vector<grpc::Service*>& services) {
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  // Otherwise a second server would share the port in silence.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             rpc::kKeepaliveMs / 2);
  builder.SetMaxReceiveMessageSize(rpc::kMaxMessageBytes);
  int port = 0;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials(), &port);
  for (grpc::Service* service : services) builder.RegisterService(service);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (!server)
    refuse("cannot listen on {}: is it taken, or not an address of this machine?", address);

  const std::string bound = address.starts_with("unix:")
                                ? address
                                : fmt::format("{}:{}", address.substr(0, address.rfind(':')), port);
  spdlog::info("listening on {}, without encryption and open to whoever reaches it", bound);
  return server;
}

std::unique_ptr<prometheus::Exposer> start_metrics(
    const std::string& address, const std::shared_ptr<prometheus::Collectable>& collectable) {
  if (address.empty()) return nullptr;
  try {
    auto exposer = std::make_unique<prometheus::Exposer>(address);
    exposer->RegisterCollectable(collectable);
    spdlog::info("metrics on http://{}:{}/metrics", address.substr(0, address.rfind(':')),
                 exposer->GetListeningPorts().at(0));
    return exposer;
  } catch (const std::exception&) {
    refuse("cannot serve metrics on {}: is it taken? See --metrics_listen", address);
  }
}

void log_state_change(const v1::Job& job, const v1::Event& event) {
  if (!event.has_state_change()) return;
  const auto& change = event.state_change();
  spdlog::info("{} is {}{}{}", job.name(), v1::Job::State_Name(change.state()),
               change.reason().empty() ? "" : ": ", change.reason());
}

int serve(const Flags& flags) {
  const std::stop_token stop = stop_on_signal();
  if (!is_local(flags.listen) && !flags.insecure) {
    refuse(
        "anyone who reaches {} could use this server and read its jobs; pass --insecure to allow "
        "that",
        flags.listen);
  }
  const fs::path folder = make_folder(flags.data_dir);
  const File lock = File::for_reading(folder);
  if (!lock.try_lock()) refuse("another server is using {}", folder.string());

  Metrics metrics;
  BlobStore blobs(folder / "blobs");
  const auto observer = [&](const v1::Job& job, const v1::Event& event) {
    metrics.observe(job, event);
    log_state_change(job, event);
  };
  JobQueue queue(folder / "hone.db", blobs,
                 {.lease = JobQueue::Seconds(flags.lease_seconds),
                  .most_crashes = flags.max_attempts,
                  .observer = observer});
  const auto collectable = metrics.collectable(queue);
  const auto exposer = start_metrics(flags.metrics_listen, collectable);
  const std::array services = {make_job_service(queue), make_worker_service(queue),
                               make_blob_service(blobs)};
  const auto server =
      start_grpc(flags.listen, {services[0].get(), services[1].get(), services[2].get()});

  while (sleep_for(250ms, stop)) handle([&] { queue.expire_leases(); });
  spdlog::info("stopping");
  queue.notifier().close();
  server->Shutdown(std::chrono::system_clock::now() + 1s);
  return 0;
}

}  // namespace
}  // namespace hone::server

int main(int argc, char** argv) {
  hone::server::Flags flags;
  CLI::App app("Keeps the queue of jobs, their logs and their files.", "hone-server");
  app.option_defaults()->always_capture_default()->take_last();
  app.add_option("--data_dir", flags.data_dir, "The folder for the database and the blobs");
  app.add_option("--listen", flags.listen,
                 "HOST:PORT or unix:PATH for gRPC; port 0 takes a free one");
  app.add_option("--metrics_listen", flags.metrics_listen,
                 "HOST:PORT for /metrics; empty for none");
  app.add_option("--lease_seconds", flags.lease_seconds,
                 "A worker that is silent this long loses its job")
      ->check(CLI::Range(1.0, 1e9));
  app.add_option("--max_attempts", flags.max_attempts,
                 "A job fails after this many crashes or lost workers")
      ->check(CLI::Range(1, 1'000'000));
  app.add_flag("--insecure", flags.insecure, "Allow listening beyond this machine");
  hone::add_log_level_flag(app);
  return hone::run_program(app, argc, argv, [&] { return hone::server::serve(flags); });
}
