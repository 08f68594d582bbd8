#include "server/grpc/services.h"

#include <absl/strings/str_replace.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include "common/base/socket_owner.h"
#include "common/rpc/connection.h"
#include "hone/v1/access_service.grpc.pb.h"
#include "hone/v1/blob_service.grpc.pb.h"
#include "hone/v1/job_service.grpc.pb.h"
#include "hone/v1/worker_service.grpc.pb.h"
#include "server/service/api.h"

namespace hone::server {
namespace {

using Context = grpc::ServerContext;
using grpc::Status;

template <class Generated>
class Translation : public Generated::Service {
 public:
  Translation(GrpcFront& front, Metrics& metrics) : front_(front) {
    const auto& service = *google::protobuf::DescriptorPool::generated_pool()->FindServiceByName(
        Generated::service_full_name());
    for (int at = 0; at < service.method_count(); ++at)
      metrics.declare_call(service.method(at)->name());
  }

 protected:
  template <class Request, class Response>
  Status serve(Context* context, const char* method, const Request& request, Response& response) {
    return front_.serve(context, method,
                        [&](const Call& call) { response = answer(call, request); });
  }

  template <class Request, class Response>
  Status serve(Context* context, const char* method, const Request& request,
               grpc::ServerWriter<Response>& stream) {
    return front_.serve(context, method, [&](const Call& call) {
      answer(call, request, [&](const Response& response) {
        if (!stream.Write(response)) fail(Code::kCancelled, "the stream was closed");
      });
    });
  }

  GrpcFront& front_;
};

class JobService final : public Translation<v1::JobService> {
 public:
  using Translation::Translation;

  Status SubmitJob(Context* context, const v1::SubmitJobRequest* in, v1::Job* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status GetJob(Context* context, const v1::GetJobRequest* in, v1::Job* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status ListJobs(Context* context, const v1::ListJobsRequest* in,
                  v1::ListJobsResponse* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status CancelJob(Context* context, const v1::CancelJobRequest* in, v1::Job* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status PauseJob(Context* context, const v1::PauseJobRequest* in, v1::Job* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status ResumeJob(Context* context, const v1::ResumeJobRequest* in, v1::Job* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status ShareJob(Context* context, const v1::ShareJobRequest* in, v1::Job* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status DeleteJob(Context* context, const v1::DeleteJobRequest* in, Empty* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status SubmitScores(Context* context, const v1::SubmitScoresRequest* in, Empty* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status ListCheckpoints(Context* context, const v1::ListCheckpointsRequest* in,
                         v1::ListCheckpointsResponse* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status GetCheckpoint(Context* context, const v1::GetCheckpointRequest* in,
                       v1::Checkpoint* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status DeleteCheckpoint(Context* context, const v1::DeleteCheckpointRequest* in,
                          Empty* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status ListWorkers(Context* context, const v1::ListWorkersRequest* in,
                     v1::ListWorkersResponse* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status DrainWorker(Context* context, const v1::DrainWorkerRequest* in, v1::Worker* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status WatchJob(Context* context, const v1::WatchJobRequest* in,
                  grpc::ServerWriter<v1::WatchJobResponse>* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status WatchRollouts(Context* context, const v1::WatchRolloutsRequest* in,
                       grpc::ServerWriter<v1::WatchRolloutsResponse>* out) override {
    return serve(context, __func__, *in, *out);
  }
};

class WorkerService final : public Translation<v1::WorkerService> {
 public:
  using Translation::Translation;

  Status AnnounceWorker(Context* context, const v1::AnnounceWorkerRequest* in,
                        v1::AnnounceWorkerResponse* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status ClaimJob(Context* context, const v1::ClaimJobRequest* in,
                  v1::ClaimJobResponse* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status ReportProgress(Context* context, const v1::ReportProgressRequest* in,
                        v1::ReportProgressResponse* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status RequestScores(Context* context, const v1::RequestScoresRequest* in,
                       v1::RequestScoresResponse* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status PullChats(Context* context, const v1::PullChatsRequest* in,
                   v1::PullChatsResponse* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status PushChats(Context* context, const v1::PushChatsRequest* in,
                   v1::PushChatsResponse* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status FinishLease(Context* context, const v1::FinishLeaseRequest* in,
                     v1::FinishLeaseResponse* out) override {
    return serve(context, __func__, *in, *out);
  }
};

class BlobService final : public Translation<v1::BlobService> {
 public:
  using Translation::Translation;

  Status GetBlob(Context* context, const v1::GetBlobRequest* in, v1::Blob* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status ReadBlob(Context* context, const v1::ReadBlobRequest* in,
                  grpc::ServerWriter<v1::ReadBlobResponse>* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status WriteBlob(Context* context, grpc::ServerReader<v1::WriteBlobRequest>* in,
                   v1::Blob* out) override {
    return front_.serve(context, __func__, [&](const Call& call) {
      *out = answer(call, [&](v1::WriteBlobRequest& chunk) { return in->Read(&chunk); });
    });
  }
};

class AccessService final : public Translation<v1::AccessService> {
 public:
  using Translation::Translation;

  Status CreateToken(Context* context, const v1::CreateTokenRequest* in, v1::Token* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status ListTokens(Context* context, const v1::ListTokensRequest* in,
                    v1::ListTokensResponse* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status RevokeToken(Context* context, const v1::RevokeTokenRequest* in, v1::Token* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status ListUsers(Context* context, const v1::ListUsersRequest* in,
                   v1::ListUsersResponse* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status LimitUser(Context* context, const v1::LimitUserRequest* in, v1::User* out) override {
    return serve(context, __func__, *in, *out);
  }
  Status GetCaller(Context* context, const v1::GetCallerRequest* in, v1::Token* out) override {
    return serve(context, __func__, *in, *out);
  }
};

std::string secret_of(const Context& context) {
  const auto header = context.client_metadata().find("authorization");
  if (header == context.client_metadata().end()) return "";
  return bearer_secret({header->second.begin(), header->second.end()});
}

}  // namespace

std::vector<std::unique_ptr<grpc::Service>> GrpcFront::make_services() {
  std::vector<std::unique_ptr<grpc::Service>> services;
  services.push_back(std::make_unique<JobService>(*this, metrics_));
  services.push_back(std::make_unique<WorkerService>(*this, metrics_));
  services.push_back(std::make_unique<BlobService>(*this, metrics_));
  services.push_back(std::make_unique<AccessService>(*this, metrics_));
  return services;
}

void GrpcFront::listen_at(const std::string& host, int port) {
  const std::lock_guard lock(mutex_);
  host_ = host;
  port_ = port;
}

// gRPC writes a peer as `ipv4:HOST:PORT` or `ipv6:%5BHOST%5D:PORT`.
bool GrpcFront::is_own_account(const std::string& peer) {
  // The file of a Unix socket is closed to other accounts.
  if (peer.starts_with("unix:")) return true;
  std::unique_lock lock(mutex_);
  if (port_ == 0) fail(Code::kUnavailable, "the server is starting");
  lock.unlock();
  const auto bare = [](const std::string& host) {
    return absl::StrReplaceAll(host, {{"%5B", ""}, {"%5D", ""}, {"[", ""}, {"]", ""}});
  };
  const std::size_t start = peer.find(':') + 1;
  const std::size_t colon = peer.rfind(':');
  const auto theirs =
      SocketAddress::of(bare(peer.substr(start, colon - start)), std::stoi(peer.substr(colon + 1)));
  const char* localhost = theirs && theirs->is_ipv4() ? "127.0.0.1" : "::1";
  const auto ours = SocketAddress::of(host_ == "localhost" ? localhost : bare(host_), port_);
  return theirs && ours && socket_owner(*theirs, *ours) == ::geteuid();
}

Status GrpcFront::serve(Context* context, const std::string& method,
                        const std::function<void(const Call&)>& handler) {
  const Stopwatch watch;
  std::optional<Error> failure;
  try {
    handler(authorizer_.admit(method,
                              {.secret = secret_of(*context),
                               .is_own_account = [&] { return is_own_account(context->peer()); },
                               .has_left = [&] { return context->IsCancelled(); }}));
  } catch (const std::exception& exception) {
    log_failure(method, failure.emplace(to_error(exception)));
  }
  metrics_.observe_call(method, failure ? std::optional(failure->code()) : std::nullopt,
                        watch.seconds());
  if (failure && failure->code() == Code::kUnavailable)
    context->AddTrailingMetadata(rpc::kAnsweredKey, "1");
  return failure ? Status(static_cast<grpc::StatusCode>(failure->code()), failure->what())
                 : Status::OK;
}

}  // namespace hone::server
