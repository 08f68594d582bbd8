#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "hone/v1/worker_service.pb.h"
#include "server/base/rank_assignment.h"
#include "server/store/job_table.h"

namespace hone::server {

using Seconds = std::chrono::duration<double>;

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

  std::string lease_id;
  std::vector<Rank> ranks;
  std::string owner;
  std::int64_t priority;
  std::int64_t shared_priority;
  std::int64_t step;
  std::int64_t total_steps;
  // Whether it loses little by leaving its device: it can save, or has nothing to save.
  bool can_yield;
  bool is_stopping;

  bool is_preparation() const { return ranks.front().assigned.device().empty(); }
};

// Who is connected, and when each lease was last heard of. None of it is stored: after a restart
// every lease has its whole time again. The store alone says whether a lease holds. Safe to share
// between threads.
class Fleet {
 public:
  // The clock may count from any moment. A worker is forgotten after `patience`.
  Fleet(std::function<Seconds()> clock, Seconds patience)
      : clock_(std::move(clock)), patience_(patience) {}

  // With `replace`, this takes the place of what was known of the worker.
  void greet(const v1::Worker& worker, bool replace);
  void forget(const std::string& worker);
  void set_draining(const std::string& worker, bool draining);
  bool is_draining(const std::string& worker);
  // Forgets the drained workers that have left, or have not been heard from for ten leases.
  std::vector<std::string> take_gone_drained();

  // After a restart, a worker with a GPU is waited for as if it had just been heard from.
  void await_gpu_worker(const std::string& worker);
  bool awaits_gpu_worker();
  // Those and the connected ones, by name.
  std::vector<std::string> gpu_workers();

  // By name, each with its jobs.
  std::vector<v1::Worker> workers();

  // To be told of each record that is committed.
  void track(const JobRecord& record);
  void renew(const v1::ReportProgressRequest& report);
  // For when the server itself has not been listening.
  void renew_all();
  std::map<JobId, Holding> holdings();
  std::optional<Holding> holding(JobId id);

  // Notes that a free device waits for the job's next attempt, in place of whatever it waited for.
  // Returns all of its pool that do, worker by worker. `withdraw` is for one that no longer does.
  std::vector<RankAssignment> offer(const RankAssignment& assigned, const v1::Job& job,
                                    const std::string& pool);
  void withdraw(const std::string& claim_id);
  // The job of which that claim may have been assigned a rank.
  std::optional<JobId> job_of_claim(const std::string& claim_id);

 private:
  struct Presence {
    v1::Worker worker;
    Seconds last_seen;
  };
  struct Times {
    Seconds heard;
    Seconds progressed;
    bool has_stepped = false;
  };
  struct Lease {
    Holding holding;
    // By rank.
    std::vector<Times> times;
  };
  struct Offer {
    RankAssignment assigned;
    JobId job;
    // Of the job when it was made. It counts for no later one.
    int attempt;
    std::string pool;
    Seconds made;
  };

  Holding with_times(const Lease& lease) const;

  std::function<Seconds()> clock_;
  Seconds patience_;
  std::mutex mutex_;
  std::map<std::string, Presence> workers_;
  // Each with when it was last heard from.
  std::map<std::string, Seconds> draining_;
  std::map<std::string, Seconds> awaited_;
  std::map<JobId, Lease> leases_;
  // By the id of their claims.
  std::map<std::string, Offer> offers_;
};

}  // namespace hone::server
