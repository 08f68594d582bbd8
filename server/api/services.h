// The gRPC face of the server. The arguments must outlive the services.
#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/api/authorizer.h"
#include "server/server_state.h"

namespace hone::server {

std::unique_ptr<grpc::Service> make_job_service(Authorizer& authorizer, ServerState& server);
std::unique_ptr<grpc::Service> make_worker_service(Authorizer& authorizer, ServerState& server);
std::unique_ptr<grpc::Service> make_blob_service(Authorizer& authorizer, ServerState& server);
std::unique_ptr<grpc::Service> make_access_service(Authorizer& authorizer, Tokens& tokens);

}  // namespace hone::server
