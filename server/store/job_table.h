#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "common/base/jobs.h"
#include "hone/internal/record.pb.h"
#include "server/store/database.h"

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
  std::set<int> states;
  v1::Job::Kind kind = v1::Job::KIND_UNSPECIFIED;
  std::string search;
  // With none in it, only the jobs that have none.
  std::optional<std::map<std::string, std::string>> metadata;
};

// Jobs, their events and their checkpoints. It keeps no rules: those are JobChange's. A negative
// limit is none. A record that cannot be read is given as a job that has failed, and marked as
// damaged.
class JobTable {
 public:
  explicit JobTable(Database& database) : database_(database) {}

  // Gives the job its name.
  void insert(JobRecord& record, const std::string& request_id);
  // Sets the columns that never change. `insert` does that.
  void describe(const v1::Job& job);
  void update(const JobRecord& record);
  void remove(JobId id);

  std::optional<JobRecord> find(JobId id);
  std::optional<JobRecord> find_by_request(const std::string& owner, const std::string& request_id);
  // The request id of the owner's newest job, of those whose ids begin so.
  std::optional<std::string> last_request(const std::string& owner, const std::string& prefix);
  std::optional<JobRecord> find_by_claim(const std::string& claim_id);
  std::optional<JobRecord> find_by_lease(const std::string& lease_id);
  std::vector<JobId> ids();
  // Newest first. They lack their prompts, their results and most inputs.
  std::vector<v1::Job> list(const JobFilter& filter, JobId before, int limit);
  // The first few with that `run_name`, of one owner or of all. A check has its job's name, and is
  // not among them.
  std::vector<JobId> named(const std::string& run_name, const std::optional<std::string>& owner);
  std::vector<JobRecord> leased();
  std::vector<JobRecord> chats();
  std::vector<JobId> ended_before(std::int64_t seconds_since_1970);
  std::map<v1::Job::State, std::int64_t> count_by_state();

  // The jobs that reading has found damaged since the last call, and that still count as alive.
  std::set<JobId> take_damaged() { return std::exchange(damaged_, {}); }
  void take_out_of_line(JobId id);

  // The first jobs without a lease that `accept` takes, in the order of the queue, of those from
  // `min_priority` up. It asks once for all the jobs that need the same of a worker, so that no
  // number of jobs which it turns down makes it slow.
  std::vector<JobRecord> waiting(v1::Job::State state, std::int64_t min_priority, int limit,
                                 const std::function<bool(const v1::Job&)>& accept);
  // The waiting jobs that need the same as this one, and go before it.
  std::int64_t count_ahead_of(const v1::Job& job);

  // Gives the event its number and time.
  void append(JobId id, v1::Event& event);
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
  std::optional<JobRecord> find_by(const char* column, const std::string& value);

  Database& database_;
  std::set<JobId> damaged_;
};

}  // namespace hone::server
