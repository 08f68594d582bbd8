#pragma once

#include "common/hub/repository.h"
#include "common/rpc/transfer.h"
#include "hone/v1/worker_service.grpc.pb.h"
#include "worker/agent/cache.h"
#include "worker/agent/proven_devices.h"

namespace hone::agent {

using Stub = v1::WorkerService::Stub;

// What all the slots of a worker share. Only the cache changes once they run.
struct Context {
  v1::Worker identity;
  // Those that `identity` offers.
  std::vector<ProvenDevice> devices;
  fs::path work_dir;
  // For each trainer.
  int threads;
  std::int64_t snapshot_bytes;
  std::int64_t feature_cache_bytes;
  // How long a job has to save when the worker is stopped.
  double stop_seconds;
  // How long a trainer waits for another job.
  double idle_seconds;
  std::int64_t cache_bytes;
  // Unset for a place in `cache`.
  std::optional<fs::path> token_cache;
  // The operator's token and cache, if jobs may use them.
  std::optional<hub::Settings> shared_login;
  std::int64_t dataset_bytes;
  // It waits for the server for as long as it takes.
  rpc::Connection connection;
  mutable Cache cache{work_dir};
};

}  // namespace hone::agent
