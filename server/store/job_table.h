#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "common/base/jobs.h"
#include "hone/internal/record.pb.h"
#include "server/sql/database.h"

namespace hone::server {

using internal::JobRecord;
using JobId = std::int64_t;

// Stands in the log for an event that cannot be read.
inline constexpr const char* kDamagedEvent = "this entry of the log is damaged";

std::string job_name(JobId id);
// Refuses anything but `jobs/{number}`.
JobId job_id(const std::string& name);

// As ListJobsRequest has it; what is empty lets every job pass.
struct JobFilter {
  std::optional<std::string> owner;
  // Only those that are shared with this user.
  std::optional<std::string> reader;
  std::set<int> states;
  v1::Job::Kind kind = v1::Job::KIND_UNSPECIFIED;
  std::string search;
  // With none in it, only the jobs that have none.
  std::optional<std::map<std::string, std::string>> metadata;
};

// The jobs that reading has found damaged, and that still count as alive. Safe to share between
// threads.
class DamagedJobs {
 public:
  void add(JobId id) {
    const std::lock_guard lock(mutex_);
    ids_.insert(id);
  }
  std::set<JobId> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(ids_, {});
  }

 private:
  std::mutex mutex_;
  std::set<JobId> ids_;
};

// Without its prompts, its result and most inputs, which leaves enough to say where it can run.
v1::Job without_bulk(v1::Job job);

// Jobs, their events and their checkpoints. It keeps no rules: those are JobChange's. A negative
// limit is none. A record that cannot be read is given as a job that has failed, and marked as
// damaged.
class JobTable {
 public:
  JobTable(Database& database, DamagedJobs& damaged) : database_(database), damaged_(damaged) {}

  // Gives the job its name.
  void insert(JobRecord& record, const std::string& request_id);
  // Sets the columns that never change, as `insert` does.
  void describe(const v1::Job& job);
  // Given what it was `before`, it leaves the indexes alone where it can.
  void update(const JobRecord& record, const JobRecord* before = nullptr);
  void set_readers(const v1::Job& job);
  void remove(JobId id);

  std::optional<JobRecord> find(JobId id);
  std::optional<JobRecord> find_by_request(const std::string& owner, const std::string& request_id);
  // The request id of the owner's newest job, of those whose ids begin so.
  std::optional<std::string> last_request(const std::string& owner, const std::string& prefix);
  std::optional<JobRecord> find_by_claim(const std::string& claim_id);
  std::optional<JobRecord> find_by_lease(const std::string& lease_id);
  // The first job for which that holds, as SQL from WHERE on.
  template <class... Values>
  std::optional<JobRecord> find_where(const std::string& clauses, const Values&... values) {
    Rows rows = database_.query("SELECT record, id, state, owner FROM jobs" + clauses, values...);
    return next_record(rows);
  }
  std::vector<JobId> ids();
  JobId last_id();
  // Newest first and without their bulk, of the ids from `first` up to `before`.
  std::vector<v1::Job> list(const JobFilter& filter, JobId first, JobId before, int limit);
  // The first few with that `run_name`, of one owner or of all. A check has its job's name, and is
  // not among them.
  std::vector<JobId> named(const std::string& run_name, const std::optional<std::string>& owner);
  std::vector<JobRecord> leased();
  // The same with only their leases, and what decides who displaces whom.
  std::vector<JobRecord> lease_outlines();
  // Those as they are stored, by job.
  std::map<JobId, std::string> packed_outlines();
  std::vector<JobRecord> chats();
  std::vector<JobId> ended_before(std::int64_t seconds_since_1970);
  std::map<v1::Job::State, std::int64_t> count_by_state();

  // For a damaged job. Returns whether it still counted as alive.
  bool take_out_of_line(JobId id);

  std::int64_t last_sequence(JobId id);
  void append(JobId id, const v1::Event& event);
  // Calls `visit` with each, until it returns false.
  void read_events(JobId id, std::int64_t after_sequence,
                   const std::function<bool(v1::Event)>& visit);

  // The same from the newest back.
  void read_events_before(JobId id, std::int64_t sequence,
                          const std::function<bool(v1::Event)>& visit);

  void put_checkpoint(JobId id, const v1::Checkpoint& checkpoint);
  void remove_checkpoint(JobId id, std::int64_t step);
  // Oldest first.
  std::vector<v1::Checkpoint> checkpoints(JobId id, std::int64_t after_step = -1, int limit = -1);
  // The checkpoint that a job's next attempt starts from.
  std::optional<v1::Checkpoint> resume_point(JobId id);

 private:
  std::optional<JobRecord> next_record(Rows& rows);
  std::vector<JobRecord> all_records(Rows rows);
  void read_pages(const std::string& sql, JobId id, std::int64_t sequence,
                  const std::function<bool(v1::Event)>& visit);
  std::optional<JobRecord> find_by(const char* column, const std::string& value);

  Database& database_;
  DamagedJobs& damaged_;
};

}  // namespace hone::server
