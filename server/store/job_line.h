#pragma once

#include <unordered_map>

#include "server/base/turns.h"
#include "server/store/job_table.h"

namespace hone::server {

// The jobs without a lease that are PREPARING or QUEUED, in the order of `in_turns`. An `Accept` is
// asked once for all the jobs that need the same of a worker, so that no number of jobs which it
// turns down makes this slow.
class JobLine {
 public:
  using Accept = std::function<bool(const v1::Job&)>;

  JobLine(Database& database, JobTable& jobs) : database_(database), jobs_(jobs) {}

  // The first that are accepted, of those from `min_priority` up. Only their names, owners,
  // priorities and needs are their own.
  std::vector<v1::Job> first(v1::Job::State state, std::int64_t min_priority, int limit,
                             const Accept& accept);

  // For a write that is to lease it. It passes over a job of one rank that another write has found.
  // If the owner has a cap, it locks them.
  std::optional<JobRecord> take_next(v1::Job::State state, const Accept& accept);

  // The waiting jobs that need the same as this one, and would start before it.
  std::int64_t count_ahead_of(const v1::Job& job);

  // Of one user, for devices.
  Standing standing_of(const std::string& owner);

 private:
  using Standings = std::map<std::string, Standing>;

  // The first of each owner's jobs for each need that is accepted.
  std::vector<Place> heads(v1::Job::State state, std::int64_t min_priority, const Accept& accept);
  std::vector<Place> all_places(Rows rows, v1::Job::State state);
  Standings standings(v1::Job::State state, const std::set<std::string>& owners);
  Standings standings(v1::Job::State state, const std::vector<Place>& places);
  // Null if the job has gone or is damaged.
  const v1::Job* example_of(const Place& place);
  // The SQL after a table's name that picks the jobs that wait.
  std::string in_line(v1::Job::State state) const;

  Database& database_;
  JobTable& jobs_;
  // A job for each need that has been seen.
  std::unordered_map<std::string, v1::Job> examples_;
  // Those of them for which several owners have waited.
  std::map<v1::Job::State, std::set<std::string>> crowded_;
};

}  // namespace hone::server
