#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <mutex>

#include "hone/v1/job_service.pb.h"
#include "hone/v1/worker_service.pb.h"
#include "server/job_change.h"
#include "server/notifier.h"

namespace hone::server {

// The server's state: jobs in the store, and leases and workers in memory. Each call is one
// transaction, which is on disk when the call returns. Safe to share between threads.
class JobQueue {
 public:
  using Seconds = std::chrono::duration<double>;

  struct Options {
    Seconds lease{60};
    // A job fails when this many of its leases have ended in a crash or run out.
    int most_crashes = 3;
    // Only this clock ends leases. It may count from any moment.
    std::function<Seconds()> clock = [] {
      return Seconds(std::chrono::steady_clock::now().time_since_epoch());
    };
    // Told of each event once it is committed. It must not call the queue.
    std::function<void(const v1::Job&, const v1::Event&)> observer = [](auto&, auto&) {};
  };

  // A lease that was held when the server stopped starts anew, so a restart costs no attempt.
  JobQueue(const fs::path& database, BlobStore& blobs, Options options);

  v1::Job submit(const v1::SubmitJobRequest& request);
  v1::Job get(JobId id);
  std::vector<v1::Job> list(JobId before, int limit);
  v1::Job cancel(JobId id);
  // The job, and up to `limit` of its events, as they were at one moment.
  v1::WatchJobResponse read_log(JobId id, std::int64_t after_sequence, int limit);
  std::vector<v1::Checkpoint> checkpoints(JobId id, std::int64_t after_step, int limit);
  std::vector<v1::Worker> workers();
  std::map<v1::Job::State, std::int64_t> count_by_state();

  // Does not wait; the response is empty if no job suits.
  v1::ClaimJobResponse claim(const v1::ClaimJobRequest& request);
  void report(const v1::ReportProgressRequest& request);
  void reserve(const v1::ReserveFilesRequest& request);
  void finish(const v1::FinishLeaseRequest& request);
  // Takes back the jobs of silent workers. To be called every so often.
  void expire_leases();

  // A job's id is the topic of its changes, and this the topic of a job starting to wait.
  static constexpr Notifier::Topic kWaitingJobs = 0;
  Notifier& notifier() { return notifier_; }
  Seconds lease() const { return options_.lease; }

 private:
  struct Presence {
    v1::Worker worker;
    Seconds last_seen;
  };

  // These need the mutex held.
  JobRecord apply(JobRecord record, const std::function<void(JobChange&)>& edit);
  JobRecord renew(const v1::Lease& lease);
  std::vector<v1::Worker> live_workers();
  v1::Job with_obstacle(v1::Job job);

  BlobStore& blobs_;
  Options options_;
  Notifier notifier_;
  std::mutex mutex_;
  JobStore store_;
  // When each leased job was last heard of.
  std::map<JobId, Seconds> heard_;
  std::map<std::string, Presence> workers_;
};

}  // namespace hone::server
