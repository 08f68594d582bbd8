#include "common/base/stopwatch.h"
#include "hone/v1/worker_service.grpc.pb.h"
#include "server/api/services.h"
#include "server/dispatcher.h"

namespace hone::server {
namespace {

using grpc::ServerContext;
using grpc::Status;

class WorkerService final : public v1::WorkerService::Service {
 public:
  WorkerService(Authorizer& authorizer, ServerState& server)
      : authorizer_(authorizer), server_(server) {}

  Status AnnounceWorker(ServerContext* context, const v1::AnnounceWorkerRequest* request,
                        v1::AnnounceWorkerResponse* response) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      Dispatcher(server_, caller).announce(*request);
      response->set_lease_seconds(server_.options.lease.count());
    });
  }

  Status ClaimJob(ServerContext* context, const v1::ClaimJobRequest* request,
                  v1::ClaimJobResponse* response) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      const Dispatcher dispatcher(server_, caller);
      Notifier::Subscription news(server_.notifier, ServerState::kWaitingJobs);
      *response = dispatcher.claim(*request);
      if (response->has_job() || !news.wait_for(std::min(server_.options.lease / 3, Seconds(10))))
        return;
      authorizer_.require_present(context, caller);
      *response = dispatcher.claim(*request);
    });
  }

  Status ReportProgress(ServerContext* context, const v1::ReportProgressRequest* request,
                        v1::ReportProgressResponse* response) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      *response = Dispatcher(server_, caller).report(*request);
    });
  }

  Status RequestScores(ServerContext* context, const v1::RequestScoresRequest* request,
                       v1::RequestScoresResponse* response) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      constexpr double kSecondsToWait = 1;
      Notifier::Subscription news(server_.notifier, job_id(request->lease().job()));
      for (const Stopwatch watch;; news.wait_for(Seconds(kSecondsToWait - watch.seconds()))) {
        *response = Dispatcher(server_, caller).request_scores(*request);
        if (response->has_scores() || watch.seconds() >= kSecondsToWait) return;
      }
    });
  }

  Status FinishLease(ServerContext* context, const v1::FinishLeaseRequest* request,
                     v1::FinishLeaseResponse*) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      Dispatcher(server_, caller).finish(*request);
    });
  }

 private:
  Authorizer& authorizer_;
  ServerState& server_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_worker_service(Authorizer& authorizer, ServerState& server) {
  return std::make_unique<WorkerService>(authorizer, server);
}

}  // namespace hone::server
