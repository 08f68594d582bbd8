#include "hone/v1/worker_service.grpc.pb.h"
#include "server/services.h"

namespace hone::server {
namespace {

using grpc::ServerContext;
using grpc::Status;

class WorkerService final : public v1::WorkerService::Service {
 public:
  explicit WorkerService(JobQueue& queue) : queue_(queue) {}

  Status ClaimJob(ServerContext* context, const v1::ClaimJobRequest* request,
                  v1::ClaimJobResponse* response) override {
    return handle([&] {
      Notifier::Subscription news(queue_.notifier(), JobQueue::kWaitingJobs);
      *response = queue_.claim(*request);
      if (response->has_job()) return;
      // Claims are also how an idle worker shows that it is there, so they return within a lease.
      const auto patience = std::min(queue_.lease() / 3, JobQueue::Seconds(10));
      if (news.wait_for(patience) && !context->IsCancelled()) *response = queue_.claim(*request);
    });
  }

  Status ReportProgress(ServerContext*, const v1::ReportProgressRequest* request,
                        v1::ReportProgressResponse*) override {
    return handle([&] { queue_.report(*request); });
  }

  Status ReserveFiles(ServerContext*, const v1::ReserveFilesRequest* request,
                      v1::ReserveFilesResponse*) override {
    return handle([&] { queue_.reserve(*request); });
  }

  Status FinishLease(ServerContext*, const v1::FinishLeaseRequest* request,
                     v1::FinishLeaseResponse*) override {
    return handle([&] { queue_.finish(*request); });
  }

 private:
  JobQueue& queue_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_worker_service(JobQueue& queue) {
  return std::make_unique<WorkerService>(queue);
}

}  // namespace hone::server
