#include "server/job_queue.h"

#include <spdlog/spdlog.h>

#include "common/error.h"
#include "common/hash.h"
#include "common/jobs.h"
#include "server/placement.h"
#include "server/submission.h"

namespace hone::server {

JobQueue::JobQueue(const fs::path& database, BlobStore& blobs, Options options)
    : blobs_(blobs), options_(std::move(options)), store_(database) {
  for (const JobRecord& record : store_.leased())
    heard_[job_id(record.job().name())] = options_.clock();
}

JobRecord JobQueue::apply(JobRecord record, const std::function<void(JobChange&)>& edit) {
  JobChange change(store_, blobs_, std::move(record));
  store_.transaction([&] {
    edit(change);
    store_.update(change.record());
  });

  const v1::Job& job = change.record().job();
  const JobId id = job_id(job.name());
  if (change.record().lease_id().empty()) {
    heard_.erase(id);
    if (!is_final(job.state())) notifier_.notify(kWaitingJobs);
  } else {
    heard_[id] = options_.clock();
  }
  notifier_.notify(id);
  for (const v1::Event& event : change.effects().events) options_.observer(job, event);
  for (const std::string& hash : change.effects().released) {
    if (!store_.is_referenced(hash)) blobs_.remove(hash);
  }
  return change.record();
}

v1::Job JobQueue::submit(const v1::SubmitJobRequest& request) {
  const std::string fingerprint = sha256(request.job().SerializeAsString());
  const std::lock_guard lock(mutex_);
  if (const auto earlier = store_.find_by_request(request.request_id())) {
    if (earlier->request_sha256() == fingerprint) return with_obstacle(earlier->job());
    fail(Code::kAlreadyExists, "the request id '{}' belongs to another job, {}",
         request.request_id(), earlier->job().name());
  }

  std::optional<v1::Job> source;
  if (const std::string& name = request.job().generation().source_job(); !name.empty()) {
    source = store_.get(job_id(name)).job();
  }
  const Submission submission = check_submission(request.job(), source, blobs_);
  JobRecord record;
  *record.mutable_job() = submission.job;
  record.set_request_sha256(fingerprint);
  record = apply(
      record, [&](JobChange& change) { change.create(request.request_id(), submission.notices); });
  return with_obstacle(record.job());
}

v1::Job JobQueue::get(JobId id) {
  const std::lock_guard lock(mutex_);
  return with_obstacle(store_.get(id).job());
}

std::vector<v1::Job> JobQueue::list(JobId before, int limit) {
  const std::lock_guard lock(mutex_);
  std::vector<v1::Job> jobs;
  for (const JobRecord& record : store_.list(before, limit))
    jobs.push_back(with_obstacle(record.job()));
  return jobs;
}

v1::Job JobQueue::cancel(JobId id) {
  const std::lock_guard lock(mutex_);
  return apply(store_.get(id), &JobChange::cancel).job();
}

v1::WatchJobResponse JobQueue::read_log(JobId id, std::int64_t after_sequence, int limit) {
  const std::lock_guard lock(mutex_);
  v1::WatchJobResponse response;
  *response.mutable_job() = with_obstacle(store_.get(id).job());
  for (v1::Event& event : store_.events(id, after_sequence, limit)) {
    *response.add_events() = std::move(event);
  }
  return response;
}

std::vector<v1::Checkpoint> JobQueue::checkpoints(JobId id, std::int64_t after_step, int limit) {
  const std::lock_guard lock(mutex_);
  store_.get(id);
  return store_.checkpoints(id, after_step, limit);
}

std::vector<v1::Worker> JobQueue::workers() {
  const std::lock_guard lock(mutex_);
  std::vector<v1::Worker> workers = live_workers();
  for (const JobRecord& record : store_.leased()) {
    const auto holder = std::ranges::find(workers, record.job().worker(), &v1::Worker::name);
    if (holder != workers.end()) holder->add_jobs(record.job().name());
  }
  return workers;
}

std::map<v1::Job::State, std::int64_t> JobQueue::count_by_state() {
  const std::lock_guard lock(mutex_);
  return store_.count_by_state();
}

std::vector<v1::Worker> JobQueue::live_workers() {
  std::erase_if(workers_, [oldest = options_.clock() - options_.lease](const auto& entry) {
    return entry.second.last_seen < oldest;
  });
  std::vector<v1::Worker> workers;
  workers.reserve(workers_.size());
  for (const auto& [name, presence] : workers_) workers.push_back(presence.worker);
  return workers;
}

v1::Job JobQueue::with_obstacle(v1::Job job) {
  const bool waits = job.state() == v1::Job::PREPARING || job.state() == v1::Job::QUEUED;
  if (waits) job.set_obstacle(find_obstacle(job, live_workers()));
  return job;
}

v1::ClaimJobResponse JobQueue::claim(const v1::ClaimJobRequest& request) {
  const v1::Worker& worker = request.worker();
  if (worker.name().empty() || request.request_id().empty()) {
    refuse("a claim needs the worker's name and a request id");
  }
  const std::lock_guard lock(mutex_);
  if (!workers_.contains(worker.name())) spdlog::info("{} is connected", worker.name());
  workers_[worker.name()] = {worker, options_.clock()};

  std::optional<JobRecord> record = store_.find_by_lease(request.request_id());
  if (!record) {
    const bool runs = request.has_device();
    record =
        store_.first_waiting(runs ? v1::Job::QUEUED : v1::Job::PREPARING, [&](const v1::Job& job) {
          return !(runs ? why_not(job, worker, request.device()) : why_not(job, worker));
        });
    if (!record) return {};
    record = apply(*record, [&](JobChange& change) {
      change.start_lease(request.request_id(), worker.name(), request.device());
    });
  }

  v1::ClaimJobResponse response;
  response.mutable_lease()->set_job(record->job().name());
  response.mutable_lease()->set_id(record->lease_id());
  response.set_lease_seconds(options_.lease.count());
  *response.mutable_job() = record->job();
  *response.mutable_prepared() = record->prepared();
  if (const auto checkpoint = JobChange(store_, blobs_, *record).resume_point()) {
    *response.mutable_checkpoint() = *checkpoint;
  }
  return response;
}

JobRecord JobQueue::renew(const v1::Lease& lease) {
  const JobId id = job_id(lease.job());
  JobRecord record = store_.get(id);
  if (lease.id().empty() || record.lease_id() != lease.id()) {
    fail(Code::kAborted, "the lease has ended, and the job is {}",
         v1::Job::State_Name(record.job().state()));
  }
  heard_[id] = options_.clock();
  if (const auto holder = workers_.find(record.job().worker()); holder != workers_.end()) {
    holder->second.last_seen = options_.clock();
  }
  return record;
}

void JobQueue::report(const v1::ReportProgressRequest& request) {
  const std::lock_guard lock(mutex_);
  const JobRecord record = renew(request.lease());
  const bool new_step = request.has_step() && request.step() != record.job().step();
  if (request.events().empty() && !new_step) return;
  apply(record, [&](JobChange& change) {
    change.receive(request.first_index(), request.events());
    if (new_step) change.set_step(request.step());
  });
}

void JobQueue::reserve(const v1::ReserveFilesRequest& request) {
  const std::lock_guard lock(mutex_);
  apply(renew(request.lease()), [&](JobChange& change) { change.reserve(request.files()); });
}

void JobQueue::finish(const v1::FinishLeaseRequest& request) {
  const std::lock_guard lock(mutex_);
  apply(renew(request.lease()), [&](JobChange& change) {
    switch (request.outcome()) {
      case v1::FinishLeaseRequest::SUCCEEDED:
        return change.succeed(request.files(), request.summary());
      case v1::FinishLeaseRequest::FAILED:
        return change.fail(request.reason());
      case v1::FinishLeaseRequest::CRASHED:
        return change.crash(request.reason(), options_.most_crashes);
      case v1::FinishLeaseRequest::RELEASED:
        return change.release(request.reason());
      default:
        refuse("the outcome is missing");
    }
  });
}

void JobQueue::expire_leases() {
  const std::lock_guard lock(mutex_);
  const Seconds oldest = options_.clock() - options_.lease;
  for (const auto& [id, last_heard] : std::map(heard_)) {
    if (last_heard >= oldest) continue;
    const JobRecord record = store_.get(id);
    const std::string reason =
        fmt::format("{} was silent for {:g} s", record.job().worker(), options_.lease.count());
    apply(record, [&](JobChange& change) { change.crash(reason, options_.most_crashes); });
  }
}

}  // namespace hone::server
