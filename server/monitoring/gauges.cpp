#include "server/monitoring/gauges.h"

#include <prometheus/gauge.h>

#include "hone/build_settings.h"

namespace hone::server {
namespace {

using Labels = std::map<std::string, std::string>;

void show_gpu(const v1::GpuReading& gpu, Labels labels, prometheus::Registry& registry) {
  labels["device"] = gpu.device();
  const auto show = [&](const char* name, const char* help, bool known, double value) {
    if (known) show_gauge(registry, name, help, labels, value);
  };
  show("hone_gpu_memory_used_bytes", "A GPU's memory in use, by any process.",
       gpu.has_memory_used_bytes(), gpu.memory_used_bytes());
  show("hone_gpu_memory_size_bytes", "All of a GPU's memory.", gpu.has_memory_total_bytes(),
       gpu.memory_total_bytes());
  show("hone_gpu_utilization_ratio", "The share of the time in which a GPU ran a kernel.",
       gpu.has_utilization(), gpu.utilization());
  show("hone_gpu_power_watts", "What a GPU draws.", gpu.has_power_watts(), gpu.power_watts());
}

void show_fallbacks(const v1::Device& device, Labels labels, prometheus::Registry& registry) {
  labels["device"] = device.id();
  for (const std::string& kernel : device.failed_kernels()) {
    labels["kernel"] = kernel;
    show_gauge(registry, "hone_gpu_kernel_fallback",
               "1 for each tuned operation that failed a device's self-test.", labels, 1);
  }
}

}  // namespace

void show_gauge(prometheus::Registry& registry, const std::string& name, const std::string& help,
                const Labels& labels, double value) {
  prometheus::BuildGauge().Name(name).Help(help).Register(registry).Add(labels).Set(value);
}

void show_workers(ServerState& server, prometheus::Registry& registry) {
  std::map<std::string, int> busy;
  int preparations = 0;
  for (const auto& [id, holding] : server.fleet.holdings()) {
    for (const Holding::Rank& rank : holding.ranks)
      ++(holding.is_preparation() ? preparations : busy[rank.assigned.worker()]);
  }
  const std::vector<v1::Worker> workers = server.fleet.workers();
  std::map<std::string, int> devices = {{"busy", 0}, {"free", 0}, {"drained", 0}};
  for (const v1::Worker& worker : workers) {
    devices["busy"] += busy[worker.name()];
    devices[worker.draining() ? "drained" : "free"] += worker.devices_size() - busy[worker.name()];
    const Labels labels = {{"worker", worker.name().substr(worker.name().find('/') + 1)}};
    for (const v1::GpuReading& gpu : worker.gpus()) show_gpu(gpu, labels, registry);
    for (const v1::Device& device : worker.devices()) show_fallbacks(device, labels, registry);
    if (worker.disk_size_bytes() == 0) continue;
    show_gauge(registry, "hone_worker_disk_free_bytes", "The room on a worker's disk.", labels,
               worker.disk_free_bytes());
    show_gauge(registry, "hone_worker_disk_size_bytes", "The size of a worker's disk.", labels,
               worker.disk_size_bytes());
  }
  show_gauge(registry, "hone_preparations", "Jobs that a worker is preparing.", {}, preparations);
  show_gauge(registry, "hone_workers", "Connected workers.", {}, workers.size());
  for (const auto& [state, count] : devices) {
    show_gauge(registry, "hone_devices", "The workers' devices, by state.", {{"state", state}},
               count);
  }
}

void show_server(ServerState& server, prometheus::Registry& registry) {
  show_gauge(registry, "hone_build_info", "Always 1; its label is the server's version.",
             {{"version", HONE_VERSION}}, 1);
  const auto show = [&](const char* name, const char* help, double value) {
    show_gauge(registry, name, help, {}, value);
  };
  const fs::space_info disk =
      fs::space(server.location.folder / (server.location.blob_store.empty() ? "blobs" : "."));
  show("hone_storage_free_bytes", "The room on the server's disk.", disk.available);
  show("hone_storage_size_bytes", "The size of the server's disk.", disk.capacity);
  show("hone_storage_up", "1 while the server's database and its bucket take what it writes.",
       server.obstacle().empty() ? 1 : 0);
}

void show_stored(ServerState& server, prometheus::Registry& registry) {
  server.store.read([&](Tables& tables) {
    std::int64_t total = 0;
    for (const auto& [user, bytes] : tables.references.bytes_by_user()) total += bytes;
    show_gauge(registry, "hone_storage_blob_bytes",
               "Stored files and submitted jobs; a file that several users have counts for each.",
               {}, total);
    show_gauge(registry, "hone_storage_database_bytes",
               "The database; for SQLite, with its write-ahead log.", {},
               tables.database.size_bytes());
    auto counts = tables.jobs.count_by_state();
    for (int number = v1::Job::STATE_UNSPECIFIED + 1; number <= v1::Job::State_MAX; ++number) {
      const auto state = static_cast<v1::Job::State>(number);
      show_gauge(registry, "hone_jobs", "Jobs, by state.", {{"state", v1::Job::State_Name(state)}},
                 counts[state]);
    }
  });
}

}  // namespace hone::server
