#include "server/fleet.h"

#include <spdlog/spdlog.h>

namespace hone::server {

void Fleet::greet(const v1::Worker& worker, bool replace) {
  const std::lock_guard lock(mutex_);
  const auto [entry, is_new] = workers_.try_emplace(worker.name());
  if (is_new) spdlog::info("{} is connected", worker.name());
  if (is_new || replace) entry->second.worker = worker;
  entry->second.last_seen = clock_();
}

void Fleet::forget(const std::string& worker) {
  const std::lock_guard lock(mutex_);
  if (workers_.erase(worker) > 0) spdlog::info("{} has left", worker);
}

void Fleet::set_draining(const std::string& worker, bool draining) {
  const std::lock_guard lock(mutex_);
  draining_.erase(worker);
  if (draining) draining_.insert(worker);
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
  std::multimap<std::string_view, JobId> jobs;
  for (const auto& [id, lease] : leases_) jobs.emplace(lease.holding.worker, id);

  std::vector<v1::Worker> workers;
  for (const auto& [name, presence] : workers_) {
    v1::Worker& worker = workers.emplace_back(presence.worker);
    worker.set_draining(draining_.contains(name));
    worker.clear_jobs();
    for (auto [job, end] = jobs.equal_range(name); job != end; ++job) {
      worker.add_jobs(job_name(job->second));
    }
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
  if (lease.holding.lease_id != record.lease_id()) lease.heard = lease.progressed = clock_();
  lease.holding = {.lease_id = record.lease_id(),
                   .worker = job.worker(),
                   .device = record.device(),
                   .owner = job.owner(),
                   .priority = job.spec().priority(),
                   .step = job.step(),
                   .total_steps = job.summary().total_steps(),
                   .is_stopping = job.stopping() != v1::Interruption::CAUSE_UNSPECIFIED};
}

void Fleet::renew(const v1::Lease& lease, bool idle) {
  const JobId id = job_id(lease.job());
  const std::lock_guard lock(mutex_);
  const auto found = leases_.find(id);
  if (found == leases_.end() || found->second.holding.lease_id != lease.id()) return;
  found->second.heard = clock_();
  if (!idle) found->second.progressed = clock_();
  if (const auto holder = workers_.find(found->second.holding.worker); holder != workers_.end()) {
    holder->second.last_seen = clock_();
  }
}

void Fleet::renew_all() {
  const std::lock_guard lock(mutex_);
  for (auto& [id, lease] : leases_) lease.heard = lease.progressed = clock_();
}

// A worker that is silent is not known to stand still.
Holding Fleet::with_times(const Lease& lease) const {
  Holding holding = lease.holding;
  holding.silence = clock_() - lease.heard;
  holding.standstill = lease.heard - lease.progressed;
  return holding;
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
