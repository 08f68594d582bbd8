#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <set>

#include "server/service/roster.h"
#include "server/store/fleet_table.h"

namespace hone::server {

// A job that workers hold.
struct Holding {
  struct Rank {
    RankAssignment assigned;
    // How long ago it was heard from.
    Seconds silence{0};
  };

  // How long none of the ranks that are still at work has made progress. One that waits for another
  // makes none.
  Seconds standstill{0};
  bool has_stepped = false;
  // Whether rank 0 reports to this server.
  bool reports_here = false;
  std::string lease_id;
  std::vector<Rank> ranks;
  std::string owner;
  std::int64_t priority;
  std::int64_t shared_priority;
  std::int64_t step;
  std::int64_t total_steps;
  // Since 1970.
  Seconds start_time;
  // Whether it loses little by leaving its device: it can save, or has nothing to save.
  bool can_yield;
  bool is_stopping;

  bool is_preparation() const { return ranks.front().assigned.device().empty(); }
};

// This server's view of who is connected, and of when each lease was last heard of. A lease has its
// whole time from when the server learns of it. The store alone says whether a lease holds, and
// several servers bring their views together through it. Safe to share between threads.
class Fleet {
 public:
  // The clock may count from any moment. A worker is forgotten after `patience`.
  Fleet(std::function<Seconds()> clock, Seconds patience)
      : clock_(std::move(clock)), patience_(patience) {}

  // With `replace`, this takes the place of what was known of the worker. Returns whether it is
  // new.
  bool greet(const v1::Worker& worker, bool replace);
  void forget(const std::string& worker);
  void set_draining(const std::set<std::string>& workers);
  // Forgets the drained workers that have left, or have not been heard from for ten leases.
  std::vector<std::string> take_gone_drained();
  // After a restart, a worker with a GPU is waited for as if it had just been heard from.
  void await_gpu_worker(const std::string& worker);
  bool awaits_gpu_worker();
  // Those and the connected ones, by name.
  std::vector<std::string> gpu_workers();
  // By name, each with its jobs.
  std::vector<v1::Worker> workers();
  // It stays the same object until a worker comes, goes or changes.
  std::shared_ptr<const Roster> roster();

  // To be told of each record that is committed.
  void track(const JobRecord& record);
  // Returns whether that is all there is to do, as far as this view goes: the report has nothing
  // new, the lease is that user's, and it has nothing to be told.
  bool renew(const v1::ReportProgressRequest& report, const std::string& user);
  // For when the server itself has not been listening.
  void renew_all();
  std::map<JobId, Holding> holdings();
  std::optional<Holding> holding(JobId id);
  // Of the jobs on devices.
  std::optional<std::int64_t> lowest_shared_priority();
  // The job of which that claim has been assigned a rank after the first.
  std::optional<JobId> job_of_claim(const std::string& claim_id);

  // What this server has heard and others should know by now: of one worker or rank, no more than
  // eight times a lease unless it has changed.
  FleetNews take_news();
  void learn(const FleetNews& news);
  // All the leases in the store, as read since `take_news`.
  void learn_leases(const std::map<JobId, std::string>& packed_outlines);

 private:
  struct Presence {
    v1::Worker worker;
    Seconds last_seen = Seconds::min();
    Seconds told = Seconds::min();
  };
  struct Pulse {
    Heartbeat latest;
    Seconds heard_here = Seconds::min();
    Seconds told = Seconds::min();
  };
  struct Lease {
    Holding holding;
    Seconds known_since;
    // What `learn_leases` has made it from, unless it has been tracked since.
    std::string packed_outline;
  };

  void describe(const std::string& name, const v1::Worker& worker);
  void remove_worker(const std::string& name);
  void forget_silent_workers();
  void put_lease(const JobRecord& record);
  void drop_lease(JobId id);
  Holding with_times(const Lease& lease) const;

  std::function<Seconds()> clock_;
  Seconds patience_;
  std::mutex mutex_;
  std::map<std::string, Presence> workers_;
  // No worker falls silent before this.
  Seconds all_present_until_ = Seconds::min();
  std::shared_ptr<const Roster> roster_;
  // Each with when it was last heard from.
  std::map<std::string, Seconds> draining_;
  std::map<std::string, Seconds> awaited_;
  std::map<JobId, Lease> leases_;
  std::map<std::string, JobId> replica_claims_;
  // By lease and rank. Another server's grant may be heard from before it is known.
  std::map<std::pair<std::string, int>, Pulse> pulses_;
  Seconds renewed_ = Seconds::min();
  // Since `take_news`.
  FleetNews untold_;
  std::set<JobId> tracked_;
};

}  // namespace hone::server
