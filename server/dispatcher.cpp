#include "server/dispatcher.h"

#include "common/error.h"
#include "server/placement.h"
#include "server/preemption.h"

namespace hone::server {
namespace {

using v1::Interruption;

void require_name(const v1::Worker& worker) {
  if (!worker.name().starts_with("workers/")) refuse("a worker's name is like workers/host-1a2b3c");
}

std::optional<Interruption> find_fault(const Holding& holding, const Options& options) {
  if (holding.silence > options.lease) {
    return interruption(
        Interruption::WORKER_LOST,
        fmt::format("{} was silent for {:g} s", holding.worker, options.lease.count()));
  }
  if (holding.standstill > options.stall) {
    return interruption(
        Interruption::STALLED,
        fmt::format("the {} stalled: it made no progress for {:g} s",
                    holding.device.empty() ? "preparation" : "trainer", options.stall.count()));
  }
  return std::nullopt;
}

// Edits the job if it is still under that lease.
void change_held(Ledger& ledger, JobId id, const Holding& holding,
                 const std::function<void(JobChange&)>& edit) {
  const auto find = [&](Tables& tables) {
    std::optional<JobRecord> record = tables.jobs.find(id);
    return record && record->lease_id() == holding.lease_id ? record : std::nullopt;
  };
  ledger.change(find, edit);
}

void make_room(Ledger& ledger) {
  const std::map<JobId, Holding> holdings = ledger.fleet.holdings();
  std::int64_t lowest = INT64_MAX;
  for (const auto& [id, holding] : holdings) {
    if (!holding.device.empty()) lowest = std::min(lowest, holding.priority);
  }
  if (lowest == INT64_MAX) return;

  const std::vector<v1::Worker> workers = ledger.fleet.workers();
  int devices = 0;
  for (const v1::Worker& worker : workers) devices += worker.devices_size();
  const std::vector<JobRecord> waiting = ledger.store.read([&](Tables& tables) {
    return tables.jobs.waiting(v1::Job::QUEUED, lowest + 1, devices, [&](const v1::Job& job) {
      return find_obstacle(job, workers).empty();
    });
  });
  for (const auto& [id, other] : plan_preemptions(waiting, workers, holdings)) {
    change_held(ledger, id, holdings.at(id),
                [other = other](JobChange& change) { change.preempt_for(other); });
  }
}

}  // namespace

JobRecord require_lease(std::optional<JobRecord> record, const std::string& lease_id,
                        const Caller& caller) {
  const bool is_held = record && !lease_id.empty() && record->lease_id() == lease_id &&
                       record->lease_holder() == caller.user();
  if (!is_held) fail(Code::kAborted, "the lease has ended");
  return *std::move(record);
}

void Dispatcher::announce(const v1::AnnounceWorkerRequest& request) const {
  const std::string& name = request.worker().name();
  require_name(request.worker());
  if (!request.leaving()) return ledger_.fleet.greet(request.worker(), /*replace=*/true);

  // The reply to its last claim may not have reached it.
  for (const auto& [id, holding] : ledger_.fleet.holdings()) {
    if (holding.worker != name) continue;
    change_held(ledger_, id, holding, [&](JobChange& change) {
      if (change.record().lease_holder() != caller_.user()) return;
      change.interrupt(interruption(Interruption::WORKER_STOPPED, name + " was stopped"),
                       ledger_.options.most_crashes);
    });
  }
  ledger_.fleet.forget(name);
}

v1::ClaimJobResponse Dispatcher::claim(const v1::ClaimJobRequest& request) const {
  const v1::Worker& worker = request.worker();
  require_name(worker);
  if (request.request_id().empty()) refuse("a claim needs a request id");
  if (request.has_device() && request.device().id().empty()) refuse("the device has no id");
  ledger_.fleet.greet(worker, /*replace=*/false);

  v1::ClaimJobResponse response;
  const auto suits = [&](const v1::Job& job) {
    return !(request.has_device() ? why_not(job, worker, request.device()) : why_not(job, worker));
  };
  const auto find = [&](Tables& tables) -> std::optional<JobRecord> {
    std::optional<JobRecord> record = tables.jobs.find_by_claim(request.request_id());
    if (record && record->lease_holder() != caller_.user()) refuse("the request id is taken");
    if (!record && !ledger_.fleet.is_draining(worker.name())) {
      const auto state = request.has_device() ? v1::Job::QUEUED : v1::Job::PREPARING;
      for (JobRecord& first : tables.jobs.waiting(state, INT64_MIN, 1, suits))
        record = std::move(first);
    }
    if (!record) return std::nullopt;
    if (const auto checkpoint = resume_point(tables.jobs, job_id(record->job().name()))) {
      *response.mutable_checkpoint() = *checkpoint;
    }
    return record;
  };
  const auto record = ledger_.change(find, [&](JobChange& change) {
    if (change.record().lease_id().empty()) change.start_lease(caller_, request);
  });
  if (!record) return {};

  response.mutable_lease()->set_job(record->job().name());
  response.mutable_lease()->set_id(record->lease_id());
  response.set_lease_seconds(ledger_.options.lease.count());
  *response.mutable_job() = record->job();
  *response.mutable_prepared() = record->prepared();
  response.set_hub_token(record->hub_token());
  return response;
}

v1::ReportProgressResponse Dispatcher::report(const v1::ReportProgressRequest& request) const {
  const v1::Lease& lease = request.lease();
  // Before the write, so that a disk that is slow or full costs no worker its lease.
  ledger_.fleet.renew(lease, request.idle());
  const auto record = ledger_.change(
      [&](Tables& tables) {
        return require_lease(tables.jobs.find(job_id(lease.job())), lease.id(), caller_);
      },
      [&](JobChange& change) { change.receive(request); });
  v1::ReportProgressResponse response;
  response.set_stopping(record->job().stopping());
  return response;
}

void Dispatcher::finish(const v1::FinishLeaseRequest& request) const {
  const v1::Lease& lease = request.lease();
  const auto find = [&](Tables& tables) -> std::optional<JobRecord> {
    const std::optional<JobRecord> record = tables.jobs.find(job_id(lease.job()));
    if (record && !lease.id().empty() && record->finished_lease_id() == lease.id())
      return std::nullopt;
    return require_lease(record, lease.id(), caller_);
  };
  ledger_.change(find,
                 [&](JobChange& change) { change.finish(request, ledger_.options.most_crashes); });
}

void supervise_leases(Ledger& ledger) {
  for (const auto& [id, holding] : ledger.fleet.holdings()) {
    if (!find_fault(holding, ledger.options)) continue;
    change_held(ledger, id, holding, [&, id = id](JobChange& change) {
      // It may have been heard from while this waited for its turn.
      const auto now = ledger.fleet.holding(id);
      const auto fault = now ? find_fault(*now, ledger.options) : std::nullopt;
      if (fault) change.interrupt(*fault, ledger.options.most_crashes);
    });
  }
  make_room(ledger);
}

}  // namespace hone::server
