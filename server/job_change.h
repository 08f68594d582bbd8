#pragma once

#include <string>
#include <vector>

#include "server/blob_store.h"
#include "server/job_store.h"

namespace hone::server {

// The rules of a job's life, applied to one record within one transaction. Every change of state
// goes through `enter`. JobQueue makes one for each write, and acts on its effects after the
// commit.
class JobChange {
 public:
  struct Effects {
    std::vector<v1::Event> events;
    // Blobs that may no longer be needed.
    std::vector<std::string> released;
  };

  JobChange(JobStore& store, const BlobStore& blobs, JobRecord record)
      : store_(store), blobs_(blobs), record_(std::move(record)) {}

  const JobRecord& record() const { return record_; }
  const Effects& effects() const { return effects_; }

  void create(const std::string& request_id, const std::vector<std::string>& notices);
  void cancel();

  // A preparation if the job is PREPARING, and an attempt if it is QUEUED.
  void start_lease(const std::string& lease_id, const std::string& worker,
                   const v1::Device& device);
  // Drops the events that were received before. `first_index` is the lease's count before `events`.
  void receive(std::int64_t first_index,
               const google::protobuf::RepeatedPtrField<v1::Event>& events);
  void set_step(std::int64_t step) { job().set_step(step); }
  void reserve(const Files& files);

  // The ways in which a lease ends. After a crash the job waits again, unless that was its
  // `most_crashes`th.
  void succeed(const Files& files, const v1::Summary& summary);
  void fail(const std::string& reason);
  void crash(const std::string& reason, int most_crashes);
  void release(const std::string& reason);

  // The checkpoint that the next attempt starts from.
  std::optional<v1::Checkpoint> resume_point() const;

 private:
  v1::Job& job() { return *record_.mutable_job(); }
  JobId id() const { return job_id(record_.job().name()); }
  void enter(v1::Job::State state, const std::string& reason);
  void end_lease();
  void append(const v1::Event& event);
  void publish(v1::Checkpoint& checkpoint);
  void keep(const std::string& owner, const Files& files);
  void let_go(const std::string& owner);

  JobStore& store_;
  const BlobStore& blobs_;
  JobRecord record_;
  Effects effects_;
};

}  // namespace hone::server
