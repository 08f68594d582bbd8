#include "server/service/fleet.h"

#include <spdlog/spdlog.h>

#include "common/base/hash.h"

namespace hone::server {
namespace {

// A time that has been through another clock is off by about this.
constexpr Seconds kBlur{0.1};
constexpr int kTellingsALease = 8;

std::string placement_of(v1::Worker worker) {
  worker.clear_gpus();
  worker.clear_disk_free_bytes();
  return worker.SerializeAsString();
}

}  // namespace

void Fleet::describe(const std::string& name, const v1::Worker& worker) {
  const auto [entry, is_new] = workers_.try_emplace(name);
  if (is_new) spdlog::info("{} is connected", name);
  if (is_new) all_present_until_ = Seconds::min();
  if (is_new || placement_of(worker) != placement_of(entry->second.worker)) roster_.reset();
  entry->second.worker = worker;
  awaited_.erase(name);
}

bool Fleet::greet(const v1::Worker& worker, bool replace) {
  const std::lock_guard lock(mutex_);
  const bool is_new = !workers_.contains(worker.name());
  if (is_new || replace) describe(worker.name(), worker);
  Presence& presence = workers_.at(worker.name());
  presence.last_seen = clock_();
  if (replace || presence.told <= clock_() - patience_ / kTellingsALease)
    untold_.workers[worker.name()] = {presence.told = clock_(), presence.worker};
  return is_new;
}

void Fleet::remove_worker(const std::string& name) {
  awaited_.erase(name);
  if (draining_.contains(name)) draining_[name] = Seconds::min();
  if (workers_.erase(name) == 0) return;
  spdlog::info("{} has left", name);
  roster_.reset();
}

void Fleet::forget(const std::string& worker) {
  const std::lock_guard lock(mutex_);
  remove_worker(worker);
  untold_.workers[worker] = {clock_(), std::nullopt};
}

void Fleet::set_draining(const std::set<std::string>& workers) {
  const std::lock_guard lock(mutex_);
  if (std::erase_if(draining_, [&](const auto& entry) { return !workers.contains(entry.first); }) >
      0)
    roster_.reset();
  for (const std::string& name : workers) {
    if (draining_.try_emplace(name, clock_()).second) roster_.reset();
  }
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

void Fleet::forget_silent_workers() {
  if (clock_() <= all_present_until_) return;
  const Seconds oldest = clock_() - patience_;
  if (std::erase_if(workers_, [&](const auto& entry) { return entry.second.last_seen < oldest; }) >
      0)
    roster_.reset();
  all_present_until_ = Seconds::max();
  for (const auto& [name, presence] : workers_)
    all_present_until_ = std::min(all_present_until_, presence.last_seen + patience_);
}

std::vector<std::string> Fleet::gpu_workers() {
  awaits_gpu_worker();
  const std::lock_guard lock(mutex_);
  forget_silent_workers();
  std::set<std::string> names;
  for (const auto& [name, since] : awaited_) names.insert(name);
  for (const auto& [name, presence] : workers_) {
    if (!std::ranges::all_of(presence.worker.devices(), is_cpu)) names.insert(name);
  }
  return {names.begin(), names.end()};
}

std::vector<v1::Worker> Fleet::workers() {
  const std::lock_guard lock(mutex_);
  forget_silent_workers();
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

std::shared_ptr<const Roster> Fleet::roster() {
  const std::lock_guard lock(mutex_);
  forget_silent_workers();
  if (roster_) return roster_;
  std::vector<v1::Worker> workers;
  workers.reserve(workers_.size());
  for (const auto& [name, presence] : workers_)
    workers.emplace_back(presence.worker).set_draining(draining_.contains(name));
  return roster_ = std::make_shared<Roster>(std::move(workers));
}

void Fleet::drop_lease(JobId id) {
  const auto lease = leases_.extract(id);
  if (!lease) return;
  for (const Holding::Rank& rank : lease.mapped().holding.ranks)
    replica_claims_.erase(rank.assigned.claim_id());
}

void Fleet::put_lease(const JobRecord& record) {
  const v1::Job& job = record.job();
  const JobId id = job_id(job.name());
  if (leases_.contains(id) && leases_.at(id).holding.lease_id != record.lease_id()) drop_lease(id);
  if (record.lease_id().empty()) return;
  Lease& lease = leases_.try_emplace(id, Lease{{}, clock_()}).first->second;
  std::vector<Holding::Rank> ranks;
  for (const RankAssignment& assigned : rank_assignments_of(record)) ranks.push_back({assigned});
  for (const RankAssignment& assigned : record.replicas())
    replica_claims_[assigned.claim_id()] = id;
  lease.packed_outline.clear();
  lease.holding = {.lease_id = record.lease_id(),
                   .ranks = std::move(ranks),
                   .owner = job.owner(),
                   .priority = job.spec().priority(),
                   .shared_priority = shared_priority(job),
                   .step = std::max(job.step(), lease.holding.step),
                   .total_steps = job.summary().total_steps(),
                   .start_time = from_micros(record.lease_start_time()),
                   .can_yield = job.summary().total_steps() > 0 || job.kind() == v1::Job::CHAT,
                   .is_stopping = job.stopping() != v1::Interruption::CAUSE_UNSPECIFIED};
}

void Fleet::track(const JobRecord& record) {
  const JobId id = job_id(record.job().name());
  const std::lock_guard lock(mutex_);
  if (!record.lease_id().empty() || leases_.contains(id)) tracked_.insert(id);
  put_lease(record);
}

bool Fleet::renew(const v1::ReportProgressRequest& report, const std::string& user) {
  const v1::Lease& lease = report.lease();
  const JobId id = job_id(lease.job());
  if (!is_hex(lease.id(), 32)) return false;
  const std::lock_guard lock(mutex_);
  const std::pair key(lease.id(), lease.rank());
  Pulse& pulse = pulses_[key];
  Heartbeat& latest = pulse.latest;
  const std::int64_t step_before = latest.step;
  pulse.heard_here = latest.heard = clock_();
  if (!report.idle()) latest.progressed = clock_();
  if (report.has_step()) latest.step = std::max({latest.step, report.step(), std::int64_t{0}});
  if (pulse.told <= clock_() - patience_ / kTellingsALease ||
      (step_before < 0 && latest.step >= 0)) {
    pulse.told = clock_();
    untold_.heartbeats[key] = latest;
  }
  const auto found = leases_.find(id);
  if (found == leases_.end()) return false;
  const Holding& holding = found->second.holding;
  if (holding.lease_id != lease.id() || lease.rank() < 0 ||
      lease.rank() >= std::ssize(holding.ranks))
    return false;
  const RankAssignment& assigned = holding.ranks[lease.rank()].assigned;
  if (const auto holder = workers_.find(assigned.worker()); holder != workers_.end())
    holder->second.last_seen = clock_();
  // A later rank learns where to meet from a reply, and has done so by its first step.
  const bool has_news = !report.events().empty() || !report.meeting_place().empty() ||
                        (lease.rank() == 0 ? report.step() > holding.step : !report.has_step());
  return !has_news && !holding.is_stopping && assigned.lease_holder() == user;
}

void Fleet::renew_all() {
  const std::lock_guard lock(mutex_);
  renewed_ = clock_();
  for (auto& [name, presence] : workers_) presence.last_seen = clock_();
}

// A worker that is silent is not known to stand still.
Holding Fleet::with_times(const Lease& lease) const {
  Holding holding = lease.holding;
  const Seconds since = std::max(lease.known_since, renewed_);
  std::vector<Seconds> standstills;
  for (int rank = 0; Holding::Rank & own : holding.ranks) {
    const auto found = pulses_.find({holding.lease_id, rank});
    const Pulse pulse = found == pulses_.end() ? Pulse() : found->second;
    const Seconds heard = std::max(pulse.latest.heard, since);
    own.silence = clock_() - heard;
    if (!own.assigned.done())
      standstills.push_back(heard - std::max(pulse.latest.progressed, since));
    holding.has_stepped |= pulse.latest.step >= 0;
    if (rank++ > 0) continue;
    holding.step = std::max(holding.step, pulse.latest.step);
    holding.reports_here = pulse.heard_here + kBlur >= pulse.latest.heard;
  }
  if (!standstills.empty()) holding.standstill = std::ranges::min(standstills);
  return holding;
}

std::optional<JobId> Fleet::job_of_claim(const std::string& claim_id) {
  const std::lock_guard lock(mutex_);
  const auto found = replica_claims_.find(claim_id);
  return found == replica_claims_.end() ? std::nullopt : std::optional(found->second);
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

std::optional<std::int64_t> Fleet::lowest_shared_priority() {
  const std::lock_guard lock(mutex_);
  std::optional<std::int64_t> lowest;
  for (const auto& [id, lease] : leases_) {
    if (!lease.holding.is_preparation())
      lowest = std::min(lowest.value_or(INT64_MAX), lease.holding.shared_priority);
  }
  return lowest;
}

FleetNews Fleet::take_news() {
  const std::lock_guard lock(mutex_);
  std::set<std::string_view> held;
  for (const auto& [id, lease] : leases_) held.insert(lease.holding.lease_id);
  std::erase_if(pulses_, [&, oldest = clock_() - patience_](const auto& entry) {
    return entry.second.latest.heard < oldest && !held.contains(entry.first.first);
  });
  tracked_.clear();
  return std::exchange(untold_, {});
}

void Fleet::learn(const FleetNews& news) {
  const std::lock_guard lock(mutex_);
  for (const auto& [name, sighting] : news.workers) {
    const auto known = workers_.find(name);
    const Seconds last_seen =
        known == workers_.end() ? clock_() - patience_ : known->second.last_seen;
    if (!sighting.worker && sighting.seen + kBlur >= last_seen) remove_worker(name);
    if (!sighting.worker || sighting.seen <= last_seen + kBlur || untold_.workers.contains(name))
      continue;
    describe(name, *sighting.worker);
    workers_.at(name).last_seen = sighting.seen;
  }
  for (const auto& [key, told] : news.heartbeats) {
    Heartbeat& latest = pulses_[key].latest;
    latest = {std::max(latest.heard, told.heard), std::max(latest.progressed, told.progressed),
              std::max(latest.step, told.step)};
  }
}

// What this server has committed meanwhile is newer.
void Fleet::learn_leases(const std::map<JobId, std::string>& packed_outlines) {
  const std::lock_guard lock(mutex_);
  std::vector<JobId> ended;
  for (const auto& [id, lease] : leases_) {
    if (!packed_outlines.contains(id) && !tracked_.contains(id)) ended.push_back(id);
  }
  for (const JobId id : ended) drop_lease(id);
  for (const auto& [id, packed] : packed_outlines) {
    const auto known = leases_.find(id);
    if (tracked_.contains(id) || (known != leases_.end() && known->second.packed_outline == packed))
      continue;
    JobRecord outline;
    if (!outline.ParseFromString(packed) || outline.job().name() != job_name(id) ||
        outline.lease_id().empty())
      continue;
    put_lease(outline);
    leases_.at(id).packed_outline = packed;
  }
}

}  // namespace hone::server
