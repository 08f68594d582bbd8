#pragma once

#include <thread>

#include "client/client.h"
#include "common/base/hash.h"
#include "common/base/stopwatch.h"
#include "hone/v1/worker_service.grpc.pb.h"

namespace hone::bench {

using namespace std::chrono_literals;
using Workers = v1::WorkerService::Stub;

// It makes the calls of a hone-worker with one device, and trains nothing.
class SimulatedWorker {
 public:
  SimulatedWorker(const client::Endpoint& endpoint, const std::string& label, int number)
      : connection_(endpoint.address, endpoint.credentials, 60s) {
    identity_.set_name(fmt::format("workers/{}-{}", label, number));
    identity_.add_labels(label);
    identity_.add_devices()->set_id("cpu");
  }

  v1::ClaimJobResponse ask(bool with_device, const std::stop_token& stop = {}) const {
    v1::ClaimJobRequest request;
    *request.mutable_worker() = identity_;
    if (with_device) *request.mutable_device() = identity_.devices(0);
    request.set_request_id(random_id());
    return connection_.call(&Workers::ClaimJob, request, stop);
  }

  void claim(bool with_device) {
    do claim_ = ask(with_device);
    while (!claim_.has_job());
    sent_ = 0;
  }

  void announce(bool is_leaving) const {
    v1::AnnounceWorkerRequest request;
    *request.mutable_worker() = identity_;
    request.set_leaving(is_leaving);
    connection_.call(&Workers::AnnounceWorker, request);
  }

  // Its inputs serve as what it has made.
  void finish() const {
    v1::FinishLeaseRequest request;
    *request.mutable_lease() = claim_.lease();
    *request.mutable_files() = claim_.job().inputs();
    connection_.call(&Workers::FinishLease, request);
  }

  void report(const std::vector<v1::Event>& events) {
    v1::ReportProgressRequest request;
    *request.mutable_lease() = claim_.lease();
    request.set_first_index(std::exchange(sent_, sent_ + std::ssize(events)));
    request.set_step(sent_);
    request.mutable_events()->Add(events.begin(), events.end());
    connection_.call(&Workers::ReportProgress, request);
  }

  // Takes a step at every `interval` from `start` on, and reports as hone-worker does. Each event's
  // `seconds` is when its step ended, on `clock`.
  void train(const Stopwatch& clock, double start, double interval, std::int64_t steps) {
    while (sent_ < steps) {
      std::vector<v1::Event> events;
      for (std::int64_t step = sent_ + 1;
           step <= steps && start + step * interval <= clock.seconds(); ++step) {
        v1::Event::Metrics& metrics = *events.emplace_back().mutable_metrics();
        metrics.set_step(step);
        metrics.set_seconds(start + step * interval);
        metrics.set_loss(1.0 / step);
        metrics.set_grad_norm(1.5);
        metrics.set_learning_rate(1e-4);
      }
      if (!events.empty()) report(events);
      std::this_thread::sleep_for(rpc::kPauseBetweenReports);
    }
  }

  const v1::Lease& lease() const { return claim_.lease(); }
  rpc::Transfers transfers() const { return rpc::Transfers(connection_, lease().id()); }

 private:
  rpc::Connection connection_;
  v1::Worker identity_;
  v1::ClaimJobResponse claim_;
  std::int64_t sent_ = 0;
};

}  // namespace hone::bench
