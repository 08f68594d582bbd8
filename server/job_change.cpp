#include "server/job_change.h"

#include <set>

#include "common/error.h"
#include "common/hash.h"
#include "common/jobs.h"

namespace hone::server {
namespace {

using v1::Job;

// The owners of a job's blobs, beside its checkpoints.
constexpr const char* kInputs = "inputs";
constexpr const char* kPrepared = "prepared";
constexpr const char* kReserved = "reserved";
constexpr const char* kResult = "result";

std::string checkpoint_owner(std::int64_t step) { return fmt::format("checkpoints/{}", step); }

bool may_follow(Job::State from, Job::State to) {
  static const std::map<Job::State, std::set<Job::State>> kNext = {
      {Job::STATE_UNSPECIFIED, {Job::PREPARING}},
      {Job::PREPARING, {Job::PREPARING, Job::QUEUED, Job::FAILED, Job::CANCELLED}},
      {Job::QUEUED, {Job::RUNNING, Job::CANCELLED}},
      {Job::RUNNING, {Job::QUEUED, Job::SUCCEEDED, Job::FAILED, Job::CANCELLED}}};
  return kNext.contains(from) && kNext.at(from).contains(to);
}

}  // namespace

void JobChange::enter(Job::State state, const std::string& reason) {
  if (!may_follow(job().state(), state)) {
    hone::fail(Code::kFailedPrecondition, "job {} cannot become {}: it is {}", id(),
               Job::State_Name(state), Job::State_Name(job().state()));
  }
  job().set_state(state);
  job().set_state_reason(reason);
  if (state == Job::RUNNING && !job().has_start_time())
    *job().mutable_start_time() = timestamp_now();
  if (is_final(state)) *job().mutable_end_time() = timestamp_now();
  if (state != Job::RUNNING) end_lease();

  v1::Event event;
  event.mutable_state_change()->set_state(state);
  event.mutable_state_change()->set_reason(reason);
  append(event);
}

void JobChange::end_lease() {
  record_.clear_lease_id();
  let_go(kReserved);
}

void JobChange::append(const v1::Event& event) {
  store_.append(id(), event);
  effects_.events.push_back(event);
}

void JobChange::keep(const std::string& owner, const Files& files) {
  for (const v1::File& file : files) blobs_.require(file);
  store_.add_references(id(), owner, files);
}

void JobChange::let_go(const std::string& owner) {
  for (const std::string& hash : store_.drop_references(id(), owner))
    effects_.released.push_back(hash);
}

void JobChange::create(const std::string& request_id, const std::vector<std::string>& notices) {
  *job().mutable_create_time() = timestamp_now();
  store_.insert(record_, request_id);
  keep(kInputs, job().inputs());
  enter(Job::PREPARING, "");
  for (const std::string& notice : notices)
    append(message_event(v1::Event::Message::WARNING, notice));
}

void JobChange::cancel() {
  if (job().state() != Job::CANCELLED) enter(Job::CANCELLED, "");
}

void JobChange::start_lease(const std::string& lease_id, const std::string& worker,
                            const v1::Device& device) {
  record_.set_lease_id(lease_id);
  record_.set_lease_events(0);
  job().set_worker(worker);
  if (job().state() == Job::PREPARING) return;

  job().set_attempt(job().attempt() + 1);
  enter(Job::RUNNING, fmt::format("attempt {} on {} of {}", job().attempt(), device.id(), worker));
  if (job().attempt() == 1) return;
  v1::Event event;
  event.mutable_resumed()->set_step(job().step());
  append(event);
}

void JobChange::receive(std::int64_t first_index,
                        const google::protobuf::RepeatedPtrField<v1::Event>& events) {
  if (first_index < 0 || first_index > record_.lease_events()) {
    refuse("the events start at {}, but {} have been received", first_index,
           record_.lease_events());
  }
  for (std::int64_t index = first_index; v1::Event event : events) {
    if (index++ < record_.lease_events()) continue;
    if (event.has_state_change() || event.has_resumed())
      refuse("only the server writes that event");
    if (event.has_checkpoint()) publish(*event.mutable_checkpoint());
    append(event);
    record_.set_lease_events(index);
  }
}

void JobChange::reserve(const Files& files) {
  for (const v1::File& file : files) {
    if (!is_sha256(file.sha256())) refuse("{} has no valid hash", file.path());
  }
  store_.add_references(id(), kReserved, files);
}

void JobChange::publish(v1::Checkpoint& checkpoint) {
  const std::string owner = checkpoint_owner(checkpoint.step());
  checkpoint.set_name(job().name() + "/" + owner);
  let_go(owner);
  keep(owner, checkpoint.files());
  store_.put_checkpoint(id(), checkpoint);
  let_go(kReserved);

  std::vector<std::int64_t> steps;
  for (const v1::Checkpoint& kept : store_.checkpoints(id())) steps.push_back(kept.step());
  for (const std::int64_t step :
       checkpoints_to_drop(steps, job().spec().save_total_limit(), checkpoint.best_step())) {
    store_.remove_checkpoint(id(), step);
    let_go(checkpoint_owner(step));
  }
}

void JobChange::succeed(const Files& files, const v1::Summary& summary) {
  if (job().state() == Job::PREPARING) {
    keep(kPrepared, files);
    *record_.mutable_prepared() = files;
    *job().mutable_summary() = summary;
    record_.set_crashes(0);
    enter(Job::QUEUED, "");
  } else {
    keep(kResult, files);
    *job().mutable_result() = files;
    enter(Job::SUCCEEDED, "");
  }
}

void JobChange::fail(const std::string& reason) { enter(Job::FAILED, reason); }

void JobChange::crash(const std::string& reason, int most_crashes) {
  record_.set_crashes(record_.crashes() + 1);
  if (record_.crashes() < most_crashes) {
    release(reason);
  } else {
    fail(fmt::format("{} (gave up after {} tries)", reason, record_.crashes()));
  }
}

void JobChange::release(const std::string& reason) {
  const auto checkpoint = resume_point();
  job().set_step(checkpoint ? checkpoint->step() : 0);
  enter(job().state() == Job::PREPARING ? Job::PREPARING : Job::QUEUED, reason);
}

std::optional<v1::Checkpoint> JobChange::resume_point() const {
  const std::vector<v1::Checkpoint> all = store_.checkpoints(id());
  if (all.empty() || record_.job().spec().save_only_model()) return std::nullopt;
  return all.back();
}

}  // namespace hone::server
