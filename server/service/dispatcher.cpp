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

// `holdings` become those that the plan rests on.
std::map<JobId, JobId> plan_room(ServerState& server, std::map<JobId, Holding>& holdings) {
  const std::int64_t lowest = server.fleet.lowest_shared_priority().value_or(INT64_MAX);
  if (lowest == INT64_MAX) return {};
  const std::shared_ptr<const Roster> roster = server.fleet.roster();
  int devices = 0;
  for (const v1::Worker& worker : roster->workers) devices += worker.devices_size();
  const std::vector<v1::Job> waiting = server.store.read([&](Tables& tables) {
    const auto can_run = [&](const v1::Job& job) {
      return roster->judge(job)->obstacle.empty() && !Scorers::lacks_one(tables, job);
    };
    const bool is_urgent = !tables.line.first(v1::Job::QUEUED, lowest + 1, 1, can_run).empty();
    // The jobs before an urgent one would get the device that it cleared.
    return is_urgent ? tables.line.first(v1::Job::QUEUED, INT64_MIN, devices, can_run)
                     : std::vector<v1::Job>();
  });
  if (waiting.empty()) return {};
  holdings = server.fleet.holdings();
  return plan_preemptions(waiting, *roster, holdings);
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

void Dispatcher::greet(const v1::Worker& worker, bool replace) const {
  if (server_.fleet.greet(worker, replace)) server_.bus.publish(topic::kMembers);
}

void Dispatcher::announce(const v1::AnnounceWorkerRequest& request) const {
  const std::string& name = request.worker().name();
  require_name(request.worker());
  if (!request.leaving()) return greet(request.worker(), /*replace=*/true);
  server_.fleet.forget(name);
  server_.store.note([&](Tables& tables) { tables.fleet.withdraw_all(name); });
  server_.share();
  server_.bus.publish(topic::kMembers);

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
  // The fleet is told of a grant only after its commit, and offers may be lost in a restart.
  const std::optional<JobId> offered = tables.fleet.offered_to(claim_id);
  std::optional<JobRecord> record = tables.jobs.find_by_claim(claim_id);
  if (const auto id = offered ? offered : server_.fleet.job_of_claim(claim_id); id && !record)
    record = tables.jobs.find(*id);
  const std::optional<int> rank = record ? rank_of_claim(*record, claim_id) : std::nullopt;
  if (!rank && offered) tables.fleet.withdraw(claim_id);
  if (!rank) return std::nullopt;
  if (rank_assignments_of(*record)[*rank].lease_holder() != caller_.user())
    refuse("the request id is taken");
  return record;
}

// A job that can never have enough devices holds none.
bool Dispatcher::suits(Tables& tables, const v1::ClaimJobRequest& request,
                       const v1::Job& job) const {
  const v1::Worker& worker = request.worker();
  if (!request.has_device()) return !why_not(job, worker);
  if (why_not(job, worker, request.device()) || Scorers::lacks_one(tables, job)) return false;
  const auto judge = [&] { return server_.fleet.roster()->judge(job); };
  if (is_cpu(request.device()) && job.spec().backend() == "auto" &&
      (server_.fleet.awaits_gpu_worker() || judge()->waits_for_gpu))
    return false;
  const std::int64_t ranks = job.spec().num_processes();
  return ranks == 1 || judge()->devices_in(pool_of(worker, request.device())) >= ranks;
}

std::optional<JobRecord> Dispatcher::find_next(Tables& tables, const v1::ClaimJobRequest& request,
                                               std::vector<RankAssignment>& assignments,
                                               Claim& claim) const {
  const v1::Worker& worker = request.worker();
  claim.is_drained = tables.fleet.is_drained(worker.name());
  if (claim.is_drained) return std::nullopt;
  std::optional<JobRecord> record =
      tables.line.take_next(request.has_device() ? v1::Job::QUEUED : v1::Job::PREPARING,
                            [&](const v1::Job& job) { return suits(tables, request, job); });
  if (!record) return std::nullopt;

  RankAssignment own;
  own.set_worker(worker.name());
  own.set_device(request.device().id());
  own.set_claim_id(request.request_id());
  own.set_lease_holder(caller_.user());
  assignments = {own};
  const v1::Job& job = record->job();
  const std::size_t ranks = request.has_device() ? job.spec().num_processes() : 1;
  if (ranks == 1) return record;
  const Seconds now = server_.options.store_clock(tables);
  // A device that is still free has asked again within half a lease.
  assignments = tables.fleet.offer(
      {own, job_id(job.name()), job.attempt(), pool_of(worker, request.device()), now},
      now - server_.options.lease / 2);
  claim.is_offered = assignments.size() < ranks;
  if (claim.is_offered) return std::nullopt;
  assignments.resize(ranks);
  return record;
}

Dispatcher::Claim Dispatcher::claim(const v1::ClaimJobRequest& request) const {
  require_name(request.worker());
  if (request.request_id().empty()) refuse("a claim needs a request id");
  if (request.has_device() && request.device().id().empty()) refuse("the device has no id");
  greet(request.worker(), /*replace=*/false);

  Claim claim;
  v1::ClaimJobResponse& response = claim.response;
  std::vector<RankAssignment> assignments;
  const auto find = [&](Tables& tables) {
    claim = {};
    std::optional<JobRecord> record = find_granted(tables, request.request_id());
    if (!record) record = find_next(tables, request, assignments, claim);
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
  if (!rank) return {.is_offered = claim.is_offered, .is_drained = claim.is_drained};

  response.mutable_lease()->set_rank(*rank);
  response.mutable_lease()->set_job(record->job().name());
  response.mutable_lease()->set_id(record->lease_id());
  response.set_lease_seconds(server_.options.lease.count());
  *response.mutable_job() = record->job();
  *response.mutable_prepared() = record->prepared();
  response.set_hub_token(server_.secret_key.decrypt(record->encrypted_hub_token()).value_or(""));
  return claim;
}

v1::ReportProgressResponse Dispatcher::report(const v1::ReportProgressRequest& request) const {
  const v1::Lease& lease = request.lease();
  // Before the write, so that a disk that is slow or full costs no worker its lease.
  const bool is_only_heartbeat = server_.fleet.renew(request, caller_.user());
  if (is_only_heartbeat && server_.has_fresh_view()) return {};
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

void end_faulty_leases(ServerState& server) {
  for (const auto& [id, holding] : server.fleet.holdings()) {
    if (!server.is_in_touch()) return;
    if (!find_fault(holding, server.options)) continue;
    std::optional<Interruption> fault;
    // It may have been heard from while this waited for its turn, also by another server.
    const auto find = [&, id = id, &lease_id = holding.lease_id](Tables& tables) {
      std::optional<JobRecord> record = tables.jobs.find(id);
      if (!record || record->lease_id() != lease_id) return std::optional<JobRecord>();
      server.hear_of_lease(tables, *record);
      const std::optional<Holding> now = server.fleet.holding(id);
      fault = now && server.is_in_touch() ? find_fault(*now, server.options) : std::nullopt;
      return fault ? record : std::nullopt;
    };
    server.change(
        find, [&](JobChange& change) { change.interrupt(*fault, server.options.most_crashes); });
  }
}

// A plan from a view that is a moment old could displace one job too many.
void make_room(ServerState& server) {
  std::map<JobId, Holding> holdings;
  if (!server.is_in_touch() || plan_room(server, holdings).empty()) return;
  server.share();
  for (const auto& [id, other] : plan_room(server, holdings)) {
    change_held(server, id, holdings.at(id),
                [other = other](JobChange& change) { change.preempt_for(other); });
  }
}

}  // namespace hone::server
