#include "server/service/fleet.h"

#include <spdlog/spdlog.h>

#include "server/base/placement.h"

namespace hone::server {

void Fleet::greet(const v1::Worker& worker, bool replace) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = workers_.try_emplace(worker.name());
  if (is_new) spdlog::info("{} is connected", worker.name());
  if (is_new || replace) entry->second.worker = worker;
  entry->second.last_seen = clock_();
  awaited_.erase(worker.name());
}

void Fleet::forget(const std::string& worker) {
  const std::lock_guard lock(mutex_);
  std::erase_if(offers_,
                [&](const auto& entry) { return entry.second.assigned.worker() == worker; });
  awaited_.erase(worker);
  if (draining_.contains(worker)) draining_[worker] = Seconds::min();
  if (workers_.erase(worker) > 0) spdlog::info("{} has left", worker);
}

void Fleet::set_draining(const std::string& worker, bool draining) {
  const std::lock_guard lock(mutex_);
  draining_.erase(worker);
  if (draining) draining_[worker] = clock_();
}

std::vector<std::string> Fleet::take_gone_drained() {
  constexpr int kLeasesAway = 10;
  const std::lock_guard lock(mutex_);
  std::vector<std::string> gone;
  for (auto& [name, last_seen] : draining_) {
    if (workers_.contains(name)) last_seen = workers_.at(name).last_seen;
    if (last_seen < clock_() - kLeasesAway * patience_) gone.push_back(name);
  }
  for (const std::string& name : gone) draining_.erase(name);
  return gone;
}

void Fleet::await_gpu_worker(const std::string& worker) {
  const std::lock_guard lock(mutex_);
  awaited_[worker] = clock_();
}

bool Fleet::awaits_gpu_worker() {
  const std::lock_guard lock(mutex_);
  std::erase_if(awaited_, [&](const auto& entry) { return entry.second < clock_() - patience_; });
  return !awaited_.empty();
}

std::vector<std::string> Fleet::gpu_workers() {
  awaits_gpu_worker();
  const std::lock_guard lock(mutex_);
  std::set<std::string> names;
  for (const auto& [name, since] : awaited_) names.insert(name);
  for (const auto& [name, presence] : workers_) {
    if (presence.last_seen >= clock_() - patience_ &&
        !std::ranges::all_of(presence.worker.devices(), is_cpu))
      names.insert(name);
  }
  return {names.begin(), names.end()};
}

bool Fleet::is_draining(const std::string& worker) {
  const std::lock_guard lock(mutex_);
  return draining_.contains(worker);
}

std::vector<v1::Worker> Fleet::workers() {
  const std::lock_guard lock(mutex_);
  std::erase_if(workers_, [oldest = clock_() - patience_](const auto& entry) {
    return entry.second.last_seen < oldest;
  });
  std::map<std::string_view, std::set<JobId>> jobs;
  for (const auto& [id, lease] : leases_) {
    for (const Holding::Rank& rank : lease.holding.ranks) jobs[rank.assigned.worker()].insert(id);
  }

  std::vector<v1::Worker> workers;
  for (const auto& [name, presence] : workers_) {
    v1::Worker& worker = workers.emplace_back(presence.worker);
    worker.set_draining(draining_.contains(name));
    worker.clear_jobs();
    for (const JobId id : jobs[name]) worker.add_jobs(job_name(id));
  }
  return workers;
}

void Fleet::track(const JobRecord& record) {
  const v1::Job& job = record.job();
  const JobId id = job_id(job.name());
  const std::lock_guard lock(mutex_);
  if (record.lease_id().empty()) {
    leases_.erase(id);
    return;
  }
  Lease& lease = leases_[id];
  std::vector<Holding::Rank> ranks;
  for (const RankAssignment& assigned : rank_assignments_of(record)) ranks.push_back({assigned});
  if (lease.holding.lease_id != record.lease_id())
    lease.times.assign(ranks.size(), {clock_(), clock_()});
  lease.holding = {.lease_id = record.lease_id(),
                   .ranks = std::move(ranks),
                   .owner = job.owner(),
                   .priority = job.spec().priority(),
                   .shared_priority = shared_priority(job),
                   .step = job.step(),
                   .total_steps = job.summary().total_steps(),
                   .can_yield = job.summary().total_steps() > 0 || job.kind() == v1::Job::CHAT,
                   .is_stopping = job.stopping() != v1::Interruption::CAUSE_UNSPECIFIED};
}

void Fleet::renew(const v1::ReportProgressRequest& report) {
  const v1::Lease& lease = report.lease();
  const JobId id = job_id(lease.job());
  const std::size_t rank = lease.rank();
  const std::lock_guard lock(mutex_);
  const auto found = leases_.find(id);
  if (found == leases_.end() || found->second.holding.lease_id != lease.id() ||
      rank >= found->second.times.size())
    return;
  Times& times = found->second.times[rank];
  times.heard = clock_();
  if (!report.idle()) times.progressed = clock_();
  times.has_stepped |= report.has_step();
  const auto holder = workers_.find(found->second.holding.ranks[rank].assigned.worker());
  if (holder != workers_.end()) holder->second.last_seen = clock_();
}

void Fleet::renew_all() {
  const std::lock_guard lock(mutex_);
  for (auto& [id, lease] : leases_) {
    for (Times& times : lease.times) times.heard = times.progressed = clock_();
  }
}

// A worker that is silent is not known to stand still.
Holding Fleet::with_times(const Lease& lease) const {
  Holding holding = lease.holding;
  std::vector<Seconds> standstills;
  for (std::size_t rank = 0; const Times& times : lease.times) {
    Holding::Rank& own = holding.ranks[rank++];
    own.silence = clock_() - times.heard;
    if (!own.assigned.done()) standstills.push_back(times.heard - times.progressed);
    holding.has_stepped |= times.has_stepped;
  }
  if (!standstills.empty()) holding.standstill = std::ranges::min(standstills);
  return holding;
}

std::vector<RankAssignment> Fleet::offer(const RankAssignment& assigned, const v1::Job& job,
                                         const std::string& pool) {
  const JobId id = job_id(job.name());
  const std::lock_guard lock(mutex_);
  // A device that is still free has asked again by then.
  std::erase_if(offers_, [oldest = clock_() - patience_ / 2](const auto& entry) {
    return entry.second.made < oldest;
  });
  offers_[assigned.claim_id()] = {assigned, id, job.attempt(), pool, clock_()};
  std::vector<RankAssignment> assignments;
  for (const auto& [claim, other] : offers_) {
    if (other.job == id && other.attempt == job.attempt() && other.pool == pool &&
        !draining_.contains(other.assigned.worker()))
      assignments.push_back(other.assigned);
  }
  std::ranges::sort(assignments, {}, [](const RankAssignment& one) {
    return std::pair(one.worker(), one.device());
  });
  return assignments;
}

void Fleet::withdraw(const std::string& claim_id) {
  const std::lock_guard lock(mutex_);
  offers_.erase(claim_id);
}

// The leases are told of a grant only after its commit, and the offers are lost in a restart.
std::optional<JobId> Fleet::job_of_claim(const std::string& claim_id) {
  const std::lock_guard lock(mutex_);
  if (const auto offer = offers_.find(claim_id); offer != offers_.end()) return offer->second.job;
  for (const auto& [id, lease] : leases_) {
    for (const Holding::Rank& rank : lease.holding.ranks) {
      if (rank.assigned.claim_id() == claim_id) return id;
    }
  }
  return std::nullopt;
}

std::map<JobId, Holding> Fleet::holdings() {
  const std::lock_guard lock(mutex_);
  std::map<JobId, Holding> all;
  for (const auto& [id, lease] : leases_) all[id] = with_times(lease);
  return all;
}

std::optional<Holding> Fleet::holding(JobId id) {
  const std::lock_guard lock(mutex_);
  const auto found = leases_.find(id);
  return found == leases_.end() ? std::nullopt : std::optional(with_times(found->second));
}

}  // namespace hone::server
