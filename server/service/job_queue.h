#pragma once

#include <span>

#include "hone/v1/job_service.pb.h"
#include "server/service/server_state.h"
#include "server/service/submission.h"

namespace hone::server {

// What one client may do with jobs. A job that it may not see is Code::kNotFound, as one that is
// not there; one that is shared with it, it may only read. Its arguments must outlive it.
class JobQueue {
 public:
  JobQueue(ServerState& server, const Caller& caller) : server_(server), caller_(caller) {}

  // `notices` go into the job's log.
  v1::Job submit(const v1::SubmitJobRequest& request,
                 const std::vector<std::string>& notices = {}) const;
  // The two halves of that. The second gives the job that has the request id, old or new.
  Submission check(const v1::Job& given) const;
  JobRecord create(const Submission& submission, const std::string& request_id) const;
  // For a client that repeats a request without naming it: the request id of the caller's newest
  // job among those whose ids begin so, if that job is younger than `age`. One that was
  // cancelled is known to its owner, and does not count.
  std::optional<std::string> recent_request(const std::string& prefix, Seconds age) const;
  // Of `jobs/{number}` or `jobs/{run_name}`. Among runs of that name, the caller's own count first.
  JobId id_of(const std::string& name) const;
  v1::Job get(JobId id) const;
  // For what only its owner or an admin may do.
  v1::Job get_own(JobId id) const;
  std::vector<v1::Job> list(JobFilter filter, JobId before, int limit) const;
  // `action` is one of those that JobChange has for users.
  v1::Job act(JobId id, const std::function<void(JobChange&)>& action) const;
  void score(const v1::SubmitScoresRequest& request) const;

  struct Log {
    // The job and some of its events, as they were at one moment.
    v1::WatchJobResponse response;
    bool is_complete = true;
  };
  Log read_log(JobId id, std::int64_t after_sequence) const;
  // Visits the events up to the log's present end, outside the store's lock. Returns false if
  // `visit` did, which ends it.
  bool read_all(JobId id, std::int64_t after_sequence,
                const std::function<bool(const v1::Event&)>& visit) const;
  // Newest first, and fewer if they are large.
  std::vector<v1::Event> events_before(JobId id, std::int64_t sequence, int limit) const;
  std::vector<v1::Checkpoint> checkpoints(JobId id, std::int64_t after_step, int limit) const;

  v1::Checkpoint checkpoint(JobId id, std::int64_t step) const;
  std::vector<v1::Worker> workers() const;
  v1::Worker drain(const std::string& worker, bool draining) const;

 private:
  JobRecord find(Tables& tables, JobId id) const;
  JobRecord find_own(Tables& tables, JobId id) const;
  std::vector<v1::Job> search(const JobFilter& filter, JobId before, int limit) const;
  Ancestor find_ancestor(const spec::JobReference& reference) const;
  void add_obstacles(std::span<v1::Job> jobs) const;
  v1::Job with_obstacle(v1::Job job) const;

  ServerState& server_;
  const Caller& caller_;
};

}  // namespace hone::server
