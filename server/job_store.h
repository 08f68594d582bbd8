#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "hone/internal/record.pb.h"
#include "server/database.h"

namespace hone::server {

using internal::JobRecord;
using JobId = std::int64_t;
using Files = google::protobuf::RepeatedPtrField<v1::File>;

std::string job_name(JobId id);
// Refuses anything but `jobs/{number}`.
JobId job_id(const std::string& name);

// The tables of jobs, events, checkpoints and the blobs that they refer to. It keeps no rules:
// those are JobQueue's, which is also what keeps two threads out of it.
class JobStore {
 public:
  explicit JobStore(const std::filesystem::path& file);

  void transaction(const std::function<void()>& body) { database_.transaction(body); }

  // Gives the job its name.
  void insert(JobRecord& record, const std::string& request_id);
  void update(const JobRecord& record);
  // Throws Code::kNotFound.
  JobRecord get(JobId id);
  std::optional<JobRecord> find_by_request(const std::string& request_id);
  std::optional<JobRecord> find_by_lease(const std::string& lease_id);
  // Newest first.
  std::vector<JobRecord> list(JobId before, int limit);
  std::vector<JobRecord> leased();
  // The first job without a lease that `accept` takes, by priority and then by age.
  std::optional<JobRecord> first_waiting(v1::Job::State state,
                                         const std::function<bool(const v1::Job&)>& accept);
  std::map<v1::Job::State, std::int64_t> count_by_state();

  // Gives the event its number and time.
  void append(JobId id, v1::Event event);
  std::vector<v1::Event> events(JobId id, std::int64_t after_sequence, int limit);

  void put_checkpoint(JobId id, const v1::Checkpoint& checkpoint);
  void remove_checkpoint(JobId id, std::int64_t step);
  // Oldest first. A negative limit is none.
  std::vector<v1::Checkpoint> checkpoints(JobId id, std::int64_t after_step = -1, int limit = -1);

  // `owner` names the part of the job that needs the files.
  void add_references(JobId id, const std::string& owner, const Files& files);
  // Returns the hashes that the owner referred to.
  std::vector<std::string> drop_references(JobId id, const std::string& owner);
  bool is_referenced(const std::string& sha256);

 private:
  Database database_;
};

}  // namespace hone::server
