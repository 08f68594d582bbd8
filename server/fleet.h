#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "hone/v1/worker_service.pb.h"
#include "server/storage/job_table.h"

namespace hone::server {

using Seconds = std::chrono::duration<double>;

// A job that a worker holds.
struct Holding {
  std::string lease_id;
  std::string worker;
  // Empty for a preparation.
  std::string device;
  std::string owner;
  std::int64_t priority;
  std::int64_t step;
  std::int64_t total_steps;
  bool is_stopping;
  // How long ago it was heard from, and last made progress.
  Seconds silence{0};
  Seconds standstill{0};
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
  // By name, each with its jobs.
  std::vector<v1::Worker> workers();

  // To be told of each record that is committed.
  void track(const JobRecord& record);
  void renew(const v1::Lease& lease, bool idle);
  // For when the server itself has not been listening.
  void renew_all();
  std::map<JobId, Holding> holdings();
  std::optional<Holding> holding(JobId id);

 private:
  struct Presence {
    v1::Worker worker;
    Seconds last_seen;
  };
  struct Lease {
    Holding holding;
    Seconds heard;
    Seconds progressed;
  };

  Holding with_times(const Lease& lease) const;

  std::function<Seconds()> clock_;
  Seconds patience_;
  std::mutex mutex_;
  std::map<std::string, Presence> workers_;
  std::set<std::string> draining_;
  std::map<JobId, Lease> leases_;
};

}  // namespace hone::server
