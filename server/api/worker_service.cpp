#include "hone/v1/worker_service.grpc.pb.h"
#include "server/api/services.h"
#include "server/dispatcher.h"

namespace hone::server {
namespace {

using grpc::ServerContext;
using grpc::Status;

class WorkerService final : public v1::WorkerService::Service {
 public:
  WorkerService(Gate& gate, Ledger& ledger) : gate_(gate), ledger_(ledger) {}

  Status AnnounceWorker(ServerContext* context, const v1::AnnounceWorkerRequest* request,
                        v1::AnnounceWorkerResponse* response) override {
    return gate_.serve(context, __func__, [&](const Caller& caller) {
      Dispatcher(ledger_, caller).announce(*request);
      response->set_lease_seconds(ledger_.options.lease.count());
    });
  }

  Status ClaimJob(ServerContext* context, const v1::ClaimJobRequest* request,
                  v1::ClaimJobResponse* response) override {
    return gate_.serve(context, __func__, [&](const Caller& caller) {
      const Dispatcher dispatcher(ledger_, caller);
      Notifier::Subscription news(ledger_.notifier, Ledger::kWaitingJobs);
      *response = dispatcher.claim(*request);
      if (response->has_job() || !news.wait_for(std::min(ledger_.options.lease / 3, Seconds(10))))
        return;
      gate_.require_present(context, caller);
      *response = dispatcher.claim(*request);
    });
  }

  Status ReportProgress(ServerContext* context, const v1::ReportProgressRequest* request,
                        v1::ReportProgressResponse* response) override {
    return gate_.serve(context, __func__, [&](const Caller& caller) {
      *response = Dispatcher(ledger_, caller).report(*request);
    });
  }

  Status FinishLease(ServerContext* context, const v1::FinishLeaseRequest* request,
                     v1::FinishLeaseResponse*) override {
    return gate_.serve(context, __func__,
                       [&](const Caller& caller) { Dispatcher(ledger_, caller).finish(*request); });
  }

 private:
  Gate& gate_;
  Ledger& ledger_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_worker_service(Gate& gate, Ledger& ledger) {
  return std::make_unique<WorkerService>(gate, ledger);
}

}  // namespace hone::server
