// The gRPC face of the server. The arguments must outlive the services.
#pragma once

#include <grpcpp/grpcpp.h>
#include <grpcpp/impl/service_type.h>
#include <spdlog/spdlog.h>

#include <memory>

#include "common/error.h"
#include "server/job_queue.h"

namespace hone::server {

std::unique_ptr<grpc::Service> make_job_service(JobQueue& queue);
std::unique_ptr<grpc::Service> make_worker_service(JobQueue& queue);
std::unique_ptr<grpc::Service> make_blob_service(BlobStore& blobs);

// The RPC boundary: no exception passes it.
template <class Handler>
grpc::Status handle(const Handler& handler) {
  try {
    handler();
    return grpc::Status::OK;
  } catch (const std::exception& exception) {
    const Error error = to_error(exception);
    if (error.code() == Code::kInternal || error.code() == Code::kResourceExhausted) {
      spdlog::error("{}", error.what());
    }
    return {static_cast<grpc::StatusCode>(error.code()), error.what()};
  }
}

}  // namespace hone::server
