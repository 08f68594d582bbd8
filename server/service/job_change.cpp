#include "server/service/job_change.h"

#include <set>

#include "common/base/error.h"
#include "common/base/hash.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/spec/resolve.h"
#include "server/base/placement.h"
#include "server/service/ancestors.h"

namespace hone::server {
namespace {

using v1::Interruption;
using v1::Job;

bool may_follow(Job::State from, Job::State to) {
  static const std::map<Job::State, std::set<Job::State>> kNext = {
      {Job::STATE_UNSPECIFIED, {Job::PREPARING}},
      {Job::PREPARING,
       {Job::PREPARING, Job::QUEUED, Job::PAUSED, Job::SUCCEEDED, Job::FAILED, Job::CANCELLED}},
      {Job::QUEUED, {Job::RUNNING, Job::PAUSED, Job::CANCELLED}},
      {Job::RUNNING,
       {Job::PREPARING, Job::QUEUED, Job::PAUSED, Job::SUCCEEDED, Job::FAILED, Job::CANCELLED}},
      {Job::PAUSED, {Job::PREPARING, Job::QUEUED, Job::CANCELLED}},
      {Job::FAILED, {Job::PREPARING, Job::QUEUED}},
      {Job::CANCELLED, {Job::PREPARING, Job::QUEUED}}};
  return kNext.contains(from) && kNext.at(from).contains(to);
}

// Training goes on while a checkpoint travels, so the end of the log may be of later steps.
void add_logged_metrics(JobTable& jobs, JobId id, v1::Checkpoint& checkpoint) {
  constexpr int kMostEvents = 10'000;
  auto& metrics = *checkpoint.mutable_metrics();
  int seen = 0;
  jobs.read_events_before(id, INT64_MAX, [&](const v1::Event& event) {
    if (const auto& measured = event.evaluation(); measured.step() == checkpoint.step())
      metrics.insert(measured.metrics().begin(), measured.metrics().end());
    if (event.has_metrics() && event.metrics().step() <= checkpoint.step())
      metrics["loss"] = event.metrics().loss();
    return !metrics.contains("loss") && ++seen < kMostEvents;
  });
}

bool is_at_rest(Job::State state) { return state == Job::PAUSED || is_final(state); }

}  // namespace

void JobChange::enter(Job::State state, const std::string& reason, Interruption::Cause cause) {
  if (!may_follow(job().state(), state)) {
    fail(Code::kFailedPrecondition, "job {} cannot become {}: it is {}", id(),
         Job::State_Name(state), Job::State_Name(job().state()));
  }
  job().set_state(state);
  job().set_state_reason(reason);
  job().clear_stopping();
  job().clear_end_time();
  if (is_final(state)) *job().mutable_end_time() = timestamp_now();
  if (state != Job::RUNNING && !record_.lease_id().empty()) end_lease();

  v1::Event event;
  event.mutable_state_change()->set_state(state);
  event.mutable_state_change()->set_reason(reason);
  event.mutable_state_change()->set_cause(cause);
  append(event);
}

void JobChange::end_lease() {
  const std::int64_t devices = record_.device().empty() ? 0 : 1 + record_.replicas_size();
  tables_.users.end_turn(job().owner(), devices, from_micros(record_.lease_start_time()),
                         Seconds(seconds_of(timestamp_now())));
  record_.clear_lease_id();
  record_.clear_lease_start_time();
  record_.clear_claim_id();
  record_.clear_device();
  record_.clear_replicas();
  record_.clear_meeting_place();
  tables_.references.drop(owner(), part::kUploaded);
}

// Only a job that a worker holds is interrupted.
void JobChange::stop_as(Job::State state, const Interruption& why) {
  if (record_.lease_id().empty()) return enter(state, "");
  *job().mutable_last_interruption() = why;
  const bool says_nothing_new = state == Job::CANCELLED || why.cause() == Interruption::PAUSED;
  enter(state, says_nothing_new ? "" : why.reason(), why.cause());
}

Job::State JobChange::waiting_state() const {
  return record_.prepared().empty() ? Job::PREPARING : Job::QUEUED;
}

void JobChange::append(v1::Event event) {
  last_sequence_ = (last_sequence_ ? *last_sequence_ : tables_.jobs.last_sequence(id())) + 1;
  event.set_sequence(*last_sequence_);
  *event.mutable_create_time() = timestamp_now();
  tables_.jobs.append(id(), event);
  effects_.events.push_back(std::move(event));
}

void JobChange::keep(const std::string& part, const Files& files,
                     const std::function<bool(const std::string&)>& is_ours) {
  if (files.size() > limits::kFiles) refuse("there are more than {} files", limits::kFiles);
  for (const v1::File& file : files) {
    checked_relative(file.path());
    checked_hash(file.sha256());
    // One message for both, so that it does not tell whether someone else has the blob.
    if (!is_ours(file.sha256()) || blobs_.size_of(tables_, file.sha256()) != file.size_bytes()) {
      fail(Code::kFailedPrecondition, "{} has not been uploaded with that hash and size",
           file.path());
    }
  }
  tables_.references.drop(owner(), part);
  tables_.references.add(owner(), part, files);
}

void JobChange::keep_uploaded(const std::string& part, const Files& files) {
  keep(part, files, [&](const std::string& hash) { return tables_.references.has(owner(), hash); });
}

void JobChange::create(const Caller& caller, const std::string& request_id,
                       const std::vector<std::string>& notices) {
  job().set_owner(caller.user());
  if (caller.role() == v1::Token::USER) job().set_max_priority(caller.max_priority());
  *job().mutable_create_time() = timestamp_now();
  tables_.jobs.insert(record_, request_id);
  last_sequence_ = 0;
  keep(part::kInputs, job().inputs(),
       [&](const std::string& hash) { return may_use(caller, hash, tables_.references); });
  for (const v1::File& file : job().inputs())
    tables_.references.drop_upload(caller.user(), file.sha256());
  enter(Job::PREPARING, "");
  for (const std::string& notice : notices) warn(notice);
  if (const auto cap = tables_.line.standing_of(job().owner()).cap;
      cap && *cap < job().spec().num_processes()) {
    warn(fmt::format("it will wait until an admin lets you hold more than {}",
                     counted(*cap, "device")));
  }
  if (shared_priority(job()) == job().spec().priority()) return;
  warn(
      fmt::format("priority {} orders your own jobs; against other users' it counts as {}, your "
                  "token's max_priority",
                  job().spec().priority(), shared_priority(job())));
}

void JobChange::cancel() {
  if (job().state() == Job::CANCELLED || record_.damaged()) return;
  stop_as(Job::CANCELLED, interruption(Interruption::CANCELLED, "it was cancelled"));
}

void JobChange::pause() {
  if (job().kind() == Job::CHAT)
    fail(Code::kFailedPrecondition, "job {} answers chats, and can only be cancelled", id());
  if (job().state() == Job::PAUSED) return;
  if (job().state() == Job::RUNNING) return job().set_stopping(Interruption::PAUSED);
  stop_as(Job::PAUSED, interruption(Interruption::PAUSED, "it was paused"));
}

void JobChange::resume() {
  if (record_.damaged()) fail(Code::kDataLoss, "{}", job().state_reason());
  if (job().stopping() == Interruption::PAUSED) job().clear_stopping();
  if (!is_at_rest(job().state())) return;
  if (job().state() == Job::SUCCEEDED) {
    fail(Code::kFailedPrecondition, "job {} has succeeded, so there is nothing to resume", id());
  }
  job().set_crashes(0);
  job().set_step(tables_.jobs.resume_point(id()).value_or(v1::Checkpoint()).step());
  enter(waiting_state(), "resumed");
}

void JobChange::remove() {
  if (!is_at_rest(job().state())) {
    fail(Code::kFailedPrecondition, "job {} is {}; cancel it before deleting it", id(),
         Job::State_Name(job().state()));
  }
  tables_.references.drop_job(owner());
  tables_.jobs.remove(id());
  effects_.deleted = true;
}

void JobChange::remove_checkpoint(std::int64_t step) {
  const auto last = tables_.jobs.resume_point(id());
  if (last && last->step() == step && job().state() != Job::SUCCEEDED)
    fail(Code::kFailedPrecondition, "job {} would resume from checkpoint-{}", id(), step);
  drop_checkpoint(step);
}

void JobChange::share(const v1::ShareJobRequest& request) {
  constexpr std::size_t kMostReaders = 100;
  if (record_.damaged()) fail(Code::kDataLoss, "{}", job().state_reason());
  if (job().kind() == Job::CHAT)
    fail(Code::kFailedPrecondition, "job {} answers one user's chats", id());
  std::set readers(job().readers().begin(), job().readers().end());
  readers.insert(request.add_readers().begin(), request.add_readers().end());
  for (const std::string& name : request.remove_readers()) readers.erase(name);
  readers.erase(job().owner());
  if (readers.size() > kMostReaders) refuse("a job may be shared with {} users", kMostReaders);
  *job().mutable_readers() = {readers.begin(), readers.end()};
  tables_.jobs.set_readers(job());
  tables_.references.drop(owner(), part::kBase);
  if (!readers.empty())
    tables_.references.add(owner(), part::kBase, inputs_under(job(), spec::kModelKey));
}

void JobChange::start_lease(const std::vector<RankAssignment>& assignments) {
  const RankAssignment& first = assignments.front();
  record_.set_lease_id(random_id());
  record_.set_claim_id(first.claim_id());
  record_.set_lease_holder(first.lease_holder());
  record_.set_lease_events(0);
  record_.set_lease_start_time(to_micros(Seconds(seconds_of(timestamp_now()))));
  record_.set_device(first.device());
  record_.mutable_replicas()->Add(assignments.begin() + 1, assignments.end());
  job().set_worker(first.worker());
  if (job().state() == Job::PREPARING) return;

  job().set_attempt(job().attempt() + 1);
  if (!job().has_start_time()) *job().mutable_start_time() = timestamp_now();
  std::map<std::string, std::vector<std::string>> devices;
  for (const RankAssignment& assigned : assignments)
    devices[assigned.worker()].push_back(assigned.device());
  std::vector<std::string> places;
  places.reserve(devices.size());
  for (const auto& [worker, ids] : devices)
    places.push_back(fmt::format("{} of {}", fmt::join(ids, ", "), worker));
  enter(Job::RUNNING, fmt::format("attempt {} on {}", job().attempt(), fmt::join(places, " and ")));
  if (job().attempt() == 1) return;
  v1::Event event;
  event.mutable_resumed()->set_step(job().step());
  append(event);
}

void JobChange::receive(const v1::ReportProgressRequest& report) {
  const int rank = report.lease().rank();
  const std::int64_t received = rank_assignments_of(record_).at(rank).lease_events();
  if (report.first_index() < 0 || report.first_index() > received)
    refuse("the events start at {}, but {} have been received", report.first_index(), received);
  for (std::int64_t index = report.first_index(); v1::Event event : report.events()) {
    if (index++ < received) continue;
    if (event.has_state_change() || event.has_resumed())
      refuse("only the server writes that event");
    if (rank > 0 && !event.has_message()) refuse("only rank 0 writes that event");
    if (event.has_checkpoint()) publish(*event.mutable_checkpoint());
    note_metrics(event, job());
    append(std::move(event));
    rank == 0 ? record_.set_lease_events(index)
              : record_.mutable_replicas(rank - 1)->set_lease_events(index);
  }
  if (rank > 0) return;
  if (!report.meeting_place().empty()) record_.set_meeting_place(report.meeting_place());
  // A report that was given up on may still arrive, after a later one.
  if (report.step() > job().step()) job().set_step(report.step());
}

void JobChange::preempt_for(JobId other) {
  if (job().state() != Job::RUNNING || job().stopping() != Interruption::CAUSE_UNSPECIFIED) return;
  job().set_stopping(Interruption::PREEMPTED);
  append(message_event(v1::Event::Message::INFO,
                       fmt::format("job {} has a higher priority, and needs the device", other)));
}

void JobChange::publish(v1::Checkpoint& checkpoint) {
  if (job().state() != Job::RUNNING) refuse("a preparation has no checkpoints");
  checkpoint.set_name(job().name() + "/" + part::checkpoint(checkpoint.step()));
  *checkpoint.mutable_create_time() = timestamp_now();
  add_logged_metrics(tables_.jobs, id(), checkpoint);
  keep_uploaded(part::checkpoint(checkpoint.step()), checkpoint.files());
  // Without a limit only interim ones go, and none is left from before the last resume point.
  const std::int64_t limit = job().spec().save_total_limit();
  const std::int64_t settled =
      limit > 0 ? -1
                : std::min(tables_.jobs.resume_point(id()).value_or(checkpoint).step(),
                           checkpoint.step()) -
                      1;
  tables_.jobs.put_checkpoint(id(), checkpoint);
  for (const std::int64_t step : checkpoints_to_drop(tables_.jobs.checkpoints(id(), settled), limit,
                                                     checkpoint.best_step())) {
    drop_checkpoint(step);
  }
  tables_.references.drop(owner(), part::kUploaded);
}

void JobChange::drop_checkpoint(std::int64_t step) {
  tables_.jobs.remove_checkpoint(id(), step);
  tables_.references.drop(owner(), part::checkpoint(step));
}

void JobChange::finish(const v1::FinishLeaseRequest& request, int most_crashes) {
  if (const int rank = request.lease().rank(); rank > 0 && !request.has_interruption())
    return record_.mutable_replicas(rank - 1)->set_done(true);
  record_.set_finished_lease_id(record_.lease_id());
  if (request.has_interruption()) return interrupt(request.interruption(), most_crashes);
  succeed(request.files(), request.summary());
}

void JobChange::succeed(Files files, const v1::Summary& summary) {
  if (job().state() == Job::PREPARING) {
    if (files.empty()) refuse("a preparation must leave files");
    *job().mutable_summary() = summary;
  } else {
    files.MergeFrom(base_for_result(job()));
  }
  if (job().state() == Job::PREPARING && job().kind() != Job::CHECK) {
    keep_uploaded(part::kPrepared, files);
    *record_.mutable_prepared() = files;
    if (job().attempt() == 0) job().set_crashes(0);
    return enter(Job::QUEUED, "");
  }
  keep_uploaded(part::kResult, files);
  *job().mutable_result() = files;
  for (const v1::Checkpoint& checkpoint : tables_.jobs.checkpoints(id())) {
    if (checkpoint.interim()) drop_checkpoint(checkpoint.step());
  }
  enter(Job::SUCCEEDED, "");
}

void JobChange::forget_preparation() {
  record_.clear_prepared();
  tables_.references.drop(owner(), part::kPrepared);
}

// Returns whether any were lost that the job can make again. Files that a preparation wrote are
// also in every checkpoint, so it is given the chance to mend those first.
bool JobChange::forget_lost_files() {
  const auto is_lost = [&](const v1::File& file) {
    return !blobs_.size_of(tables_, file.sha256());
  };

  if (std::ranges::any_of(record_.prepared(), is_lost)) {
    warn("a prepared file is damaged, so the job is prepared again");
    forget_preparation();
    return true;
  }
  const auto last = tables_.jobs.resume_point(id());
  if (!last || std::ranges::none_of(last->files(), is_lost)) return false;
  drop_checkpoint(last->step());
  const auto whole = tables_.jobs.resume_point(id());
  warn(fmt::format("checkpoint-{} is damaged, so the job goes back to {}", last->step(),
                   whole ? fmt::format("checkpoint-{}", whole->step()) : "its start"));
  return true;
}

void JobChange::interrupt(Interruption interruption, int most_crashes) {
  switch (interruption.cause()) {
    case Interruption::JOB_FAULT:
    case Interruption::STORAGE_FULL:
      return stop_as(Job::FAILED, interruption);
    case Interruption::OUT_OF_MEMORY:
      job().set_memory_retries(job().memory_retries() + 1);
      break;
    case Interruption::OUTDATED:
      forget_preparation();
      break;
    case Interruption::WORKER_STOPPED:
    case Interruption::PREEMPTED:
    case Interruption::PAUSED:
    case Interruption::NO_SCORER:
      break;
    case Interruption::DAMAGED_FILE:
      if (job().state() == Job::RUNNING && forget_lost_files()) break;
      [[fallthrough]];
    case Interruption::CRASHED:
    case Interruption::STALLED:
    case Interruption::WORKER_LOST:
      job().set_crashes(job().crashes() + 1);
      if (job().crashes() < most_crashes) break;
      interruption.set_reason(
          fmt::format("{} (gave up after {} tries)", interruption.reason(), job().crashes()));
      return stop_as(Job::FAILED, interruption);
    default:
      refuse("the interruption has no cause that a worker can give");
  }
  job().set_step(tables_.jobs.resume_point(id()).value_or(v1::Checkpoint()).step());
  stop_as(job().stopping() == Interruption::PAUSED ? Job::PAUSED : waiting_state(), interruption);
}

}  // namespace hone::server
