#include "server/service/dispatcher.h"

#include "common/base/error.h"
#include "server/base/placement.h"
#include "server/service/preemption.h"

namespace hone::server {
namespace {

using v1::Interruption;

void require_name(const v1::Worker& worker) {
  if (!worker.name().starts_with("workers/")) refuse("a worker's name is like workers/host-1a2b3c");
}

std::optional<Interruption> find_fault(const Holding& holding, const Options& options) {
  for (const Holding::Rank& rank : holding.ranks) {
    if (rank.assigned.done() || rank.silence <= options.lease) continue;
    return interruption(
        Interruption::WORKER_LOST,
        fmt::format("{} was silent for {:g} s", rank.assigned.worker(), options.lease.count()));
  }
  // One rank that hangs keeps all the others' devices idle.
  const bool is_shared = holding.ranks.size() > 1;
  const Seconds limit =
      is_shared && holding.has_stepped ? std::min(options.stall, options.lease) : options.stall;
  if (holding.standstill <= limit) return std::nullopt;
  const char* what = is_shared                  ? "the ranks stalled: none made"
                     : holding.is_preparation() ? "the preparation stalled: it made no"
                                                : "the trainer stalled: it made no";
  return interruption(Interruption::STALLED,
                      fmt::format("{} progress for {:g} s", what, limit.count()));
}

std::optional<int> rank_of_claim(const JobRecord& record, const std::string& claim_id) {
  const std::vector<RankAssignment> assignments = rank_assignments_of(record);
  const auto assigned = std::ranges::find(assignments, claim_id, &RankAssignment::claim_id);
  return assigned == assignments.end() ? std::nullopt
                                       : std::optional<int>(assigned - assignments.begin());
}

// Edits the job if it is still under that lease.
void change_held(ServerState& server, JobId id, const Holding& holding,
                 const std::function<void(JobChange&)>& edit) {
  const auto find = [&](Tables& tables) {
    std::optional<JobRecord> record = tables.jobs.find(id);
    return record && record->lease_id() == holding.lease_id ? record : std::nullopt;
  };
  server.change(find, edit);
}

void make_room(ServerState& server) {
  const std::map<JobId, Holding> holdings = server.fleet.holdings();
  std::int64_t lowest = INT64_MAX;
  for (const auto& [id, holding] : holdings) {
    if (!holding.is_preparation()) lowest = std::min(lowest, holding.shared_priority);
  }
  if (lowest == INT64_MAX) return;

  const std::vector<v1::Worker> workers = server.fleet.workers();
  int devices = 0;
  for (const v1::Worker& worker : workers) devices += worker.devices_size();
  const auto can_run = [&](const v1::Job& job) {
    return find_obstacle(job, workers).empty() && !server.scorers.lacks_one(job);
  };
  const std::vector<JobRecord> waiting = server.store.read([&](Tables& tables) {
    const bool is_urgent = !tables.jobs.waiting(v1::Job::QUEUED, lowest + 1, 1, can_run).empty();
    // The jobs before an urgent one would get the device that it cleared.
    return is_urgent ? tables.jobs.waiting(v1::Job::QUEUED, INT64_MIN, devices, can_run)
                     : std::vector<JobRecord>();
  });
  for (const auto& [id, other] : plan_preemptions(waiting, workers, holdings)) {
    change_held(server, id, holdings.at(id),
                [other = other](JobChange& change) { change.preempt_for(other); });
  }
}

}  // namespace

JobRecord require_lease(std::optional<JobRecord> record, const std::string& lease_id,
                        const Caller& caller, std::optional<int> rank) {
  if (record && record->lease_id() == lease_id) {
    for (int number = 0; const RankAssignment& assigned : rank_assignments_of(*record)) {
      if (rank.value_or(number) == number && assigned.lease_holder() == caller.user())
        return *std::move(record);
      ++number;
    }
  }
  fail(Code::kAborted, "the lease has ended");
}

void Dispatcher::announce(const v1::AnnounceWorkerRequest& request) const {
  const std::string& name = request.worker().name();
  require_name(request.worker());
  if (!request.leaving()) return server_.fleet.greet(request.worker(), /*replace=*/true);
  server_.fleet.forget(name);

  // The reply to its last claim may not have reached it.
  for (const auto& [id, holding] : server_.fleet.holdings()) {
    const auto is_its_own = [&](const Holding::Rank& rank) {
      return rank.assigned.worker() == name && rank.assigned.lease_holder() == caller_.user() &&
             !rank.assigned.done();
    };
    if (std::ranges::none_of(holding.ranks, is_its_own)) continue;
    change_held(server_, id, holding, [&](JobChange& change) {
      change.interrupt(interruption(Interruption::WORKER_STOPPED, name + " was stopped"),
                       server_.options.most_crashes);
    });
  }
}

std::optional<JobRecord> Dispatcher::find_granted(Tables& tables,
                                                  const std::string& claim_id) const {
  std::optional<JobRecord> record = tables.jobs.find_by_claim(claim_id);
  if (const auto id = record ? std::nullopt : server_.fleet.job_of_claim(claim_id))
    record = tables.jobs.find(*id);
  const std::optional<int> rank = record ? rank_of_claim(*record, claim_id) : std::nullopt;
  if (!rank) return std::nullopt;
  if (rank_assignments_of(*record)[*rank].lease_holder() != caller_.user())
    refuse("the request id is taken");
  return record;
}

std::optional<JobRecord> Dispatcher::find_next(Tables& tables, const v1::ClaimJobRequest& request,
                                               std::vector<RankAssignment>& assignments) const {
  const v1::Worker& worker = request.worker();
  const std::string pool = pool_of(worker, request.device());
  server_.fleet.withdraw(request.request_id());
  if (server_.fleet.is_draining(worker.name())) return std::nullopt;
  // A job that can never have enough devices holds none.
  const auto suits = [&](const v1::Job& job) {
    if (!request.has_device()) return !why_not(job, worker);
    if (server_.scorers.lacks_one(job)) return false;
    if (is_cpu(request.device()) && job.spec().backend() == "auto" &&
        !server_.fleet.gpu_workers().empty() &&
        (server_.fleet.awaits_gpu_worker() || waits_for_gpu(job, server_.fleet.workers())))
      return false;
    const std::int64_t ranks = job.spec().num_processes();
    return !why_not(job, worker, request.device()) &&
           (ranks == 1 || count_by_pool(job, server_.fleet.workers())[pool] >= ranks);
  };
  std::vector<JobRecord> first = tables.jobs.waiting(
      request.has_device() ? v1::Job::QUEUED : v1::Job::PREPARING, INT64_MIN, 1, suits);
  if (first.empty()) return std::nullopt;

  RankAssignment own;
  own.set_worker(worker.name());
  own.set_device(request.device().id());
  own.set_claim_id(request.request_id());
  own.set_lease_holder(caller_.user());
  const v1::Job& job = first.front().job();
  const std::size_t ranks = request.has_device() ? job.spec().num_processes() : 1;
  assignments = ranks > 1 ? server_.fleet.offer(own, job, pool) : std::vector{own};
  if (assignments.size() < ranks) return std::nullopt;
  assignments.resize(ranks);
  return std::move(first.front());
}

v1::ClaimJobResponse Dispatcher::claim(const v1::ClaimJobRequest& request) const {
  const v1::Worker& worker = request.worker();
  require_name(worker);
  if (request.request_id().empty()) refuse("a claim needs a request id");
  if (request.has_device() && request.device().id().empty()) refuse("the device has no id");
  server_.fleet.greet(worker, /*replace=*/false);

  v1::ClaimJobResponse response;
  std::vector<RankAssignment> assignments;
  const auto find = [&](Tables& tables) {
    std::optional<JobRecord> record = find_granted(tables, request.request_id());
    if (!record) record = find_next(tables, request, assignments);
    const auto checkpoint =
        record ? tables.jobs.resume_point(job_id(record->job().name())) : std::nullopt;
    if (checkpoint) *response.mutable_checkpoint() = *checkpoint;
    return record;
  };
  const auto record = server_.change(find, [&](JobChange& change) {
    if (!change.record().lease_id().empty()) return;
    change.start_lease(assignments);
    if (!server_.secret_key.decrypt(change.record().encrypted_hub_token()))
      change.warn(
          "the job runs without its hub_token, as the server no longer has the secret key that "
          "encrypted it");
  });
  const std::optional<int> rank =
      record ? rank_of_claim(*record, request.request_id()) : std::nullopt;
  if (!rank) return {};

  response.mutable_lease()->set_rank(*rank);
  response.mutable_lease()->set_job(record->job().name());
  response.mutable_lease()->set_id(record->lease_id());
  response.set_lease_seconds(server_.options.lease.count());
  *response.mutable_job() = record->job();
  *response.mutable_prepared() = record->prepared();
  response.set_hub_token(server_.secret_key.decrypt(record->encrypted_hub_token()).value_or(""));
  return response;
}

v1::ReportProgressResponse Dispatcher::report(const v1::ReportProgressRequest& request) const {
  const v1::Lease& lease = request.lease();
  // Before the write, so that a disk that is slow or full costs no worker its lease.
  server_.fleet.renew(request);
  const auto record = server_.change(
      [&](Tables& tables) {
        return require_lease(tables.jobs.find(job_id(lease.job())), lease.id(), caller_,
                             lease.rank());
      },
      [&](JobChange& change) { change.receive(request); });
  v1::ReportProgressResponse response;
  response.set_stopping(record->job().stopping());
  response.set_meeting_place(record->meeting_place());
  return response;
}

v1::RequestScoresResponse Dispatcher::request_scores(
    const v1::RequestScoresRequest& request) const {
  const JobId id = job_id(request.lease().job());
  server_.store.read([&](Tables& tables) {
    require_lease(tables.jobs.find(id), request.lease().id(), caller_, 0);
  });
  return server_.scorers.request(id, request.rollouts());
}

void Dispatcher::finish(const v1::FinishLeaseRequest& request) const {
  const v1::Lease& lease = request.lease();
  const auto find = [&](Tables& tables) -> std::optional<JobRecord> {
    const std::optional<JobRecord> record = tables.jobs.find(job_id(lease.job()));
    if (record && !lease.id().empty() && record->finished_lease_id() == lease.id())
      return std::nullopt;
    return require_lease(record, lease.id(), caller_, lease.rank());
  };
  server_.change(find,
                 [&](JobChange& change) { change.finish(request, server_.options.most_crashes); });
}

void supervise_leases(ServerState& server) {
  for (const auto& [id, holding] : server.fleet.holdings()) {
    if (!find_fault(holding, server.options)) continue;
    change_held(server, id, holding, [&, id = id](JobChange& change) {
      // It may have been heard from while this waited for its turn.
      const auto now = server.fleet.holding(id);
      const auto fault = now ? find_fault(*now, server.options) : std::nullopt;
      if (fault) change.interrupt(*fault, server.options.most_crashes);
    });
  }
  make_room(server);
}

}  // namespace hone::server
