#pragma once

#include "common/hub/repository.h"
#include "common/rpc/transfer.h"
#include "hone/v1/worker_service.grpc.pb.h"

namespace hone::agent {

// What all the slots of a worker share. Nothing in it changes once they run.
struct Context {
  v1::Worker identity;
  fs::path work_dir;
  // For each trainer.
  int threads;
  hub::Settings hub;
  // It waits for the server for as long as it takes.
  rpc::Connection connection;
  rpc::Transfers transfers{connection};
  std::unique_ptr<v1::WorkerService::Stub> stub = v1::WorkerService::NewStub(connection.channel());
};

}  // namespace hone::agent
