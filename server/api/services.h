// The gRPC face of the server. The arguments must outlive the services.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/api/gate.h"
#include "server/ledger.h"

namespace hone::server {

std::unique_ptr<grpc::Service> make_job_service(Gate& gate, Ledger& ledger);
std::unique_ptr<grpc::Service> make_worker_service(Gate& gate, Ledger& ledger);
std::unique_ptr<grpc::Service> make_blob_service(Gate& gate, Ledger& ledger);
std::unique_ptr<grpc::Service> make_access_service(Gate& gate, Tokens& tokens);

}  // namespace hone::server
