#pragma once

#include <optional>
#include <string>
#include <vector>

#include "hone/v1/job_service.pb.h"
#include "hone/v1/worker_service.pb.h"
#include "server/base/rank_assignment.h"
#include "server/blobs/blobs.h"
#include "server/service/caller.h"

namespace hone::server {

// The rules of a job's life, applied to one record within one transaction. Every change of state
// goes through `enter`. ServerState makes one for each write, and acts on its effects after the
// commit.
class JobChange {
 public:
  struct Effects {
    std::vector<v1::Event> events;

    bool deleted = false;
  };

  JobChange(Tables& tables, Blobs& blobs, JobRecord record)
      : tables_(tables), blobs_(blobs), record_(std::move(record)) {}

  const JobRecord& record() const { return record_; }
  JobRecord take_record() && { return std::move(record_); }
  const Effects& effects() const { return effects_; }

  // What users ask for. Asking again changes nothing.
  void create(const Caller& caller, const std::string& request_id,
              const std::vector<std::string>& notices);
  void cancel();
  void pause();
  void resume();
  void remove();
  void remove_checkpoint(std::int64_t step);
  void share(const v1::ShareJobRequest& request);

  // A preparation if the job is PREPARING, and an attempt if it is QUEUED.
  void start_lease(const std::vector<RankAssignment>& assignments);
  // Drops the events that were received before.
  void receive(const v1::ReportProgressRequest& report);
  void preempt_for(JobId other);
  void warn(const std::string& text) { append(message_event(v1::Event::Message::WARNING, text)); }

  // The ways in which a lease ends. After a cause that counts, the job waits again unless that was
  // its `most_crashes`th.
  void finish(const v1::FinishLeaseRequest& request, int most_crashes);
  void interrupt(v1::Interruption interruption, int most_crashes);

 private:
  v1::Job& job() { return *record_.mutable_job(); }
  JobId id() const { return job_id(record_.job().name()); }
  BlobOwner owner() const { return {record_.job().owner(), id()}; }

  void enter(v1::Job::State state, const std::string& reason,
             v1::Interruption::Cause cause = v1::Interruption::CAUSE_UNSPECIFIED);
  void stop_as(v1::Job::State state, const v1::Interruption& why);
  v1::Job::State waiting_state() const;
  void append(v1::Event event);
  void end_lease();
  void succeed(Files files, const v1::Summary& summary);
  void publish(v1::Checkpoint& checkpoint);
  void drop_checkpoint(std::int64_t step);
  void forget_preparation();
  bool forget_lost_files();

  // Makes the files that part of the job. `is_ours` says whether the sender had each.
  void keep(const std::string& part, const Files& files,
            const std::function<bool(const std::string&)>& is_ours);
  void keep_uploaded(const std::string& part, const Files& files);

  Tables& tables_;
  Blobs& blobs_;
  JobRecord record_;
  Effects effects_;
  // Of its log, once that has been looked up.
  std::optional<std::int64_t> last_sequence_;
};

}  // namespace hone::server
