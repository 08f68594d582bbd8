#include "server/service/job_queue.h"

#include <absl/strings/numbers.h>
#include <fmt/ranges.h>

#include "common/base/error.h"
#include "common/base/hash.h"
#include "common/base/limits.h"
#include "common/base/proto_json.h"
#include "common/base/text.h"
#include "common/spec/resolve.h"
#include "common/spec/rollouts.h"
#include "server/base/placement.h"
#include "server/service/submission.h"

namespace hone::server {
namespace {

bool waits(const v1::Job& job) {
  return job.state() == v1::Job::PREPARING || job.state() == v1::Job::QUEUED;
}

std::string describe_place(const JobRecord& record, JobLine& line) {
  const v1::Job& job = record.job();
  if (!record.lease_id().empty()) return job.worker() + " is preparing it";
  const std::int64_t ranks = job.spec().num_processes();
  const std::string devices = ranks > 1 ? fmt::format("{} free devices", ranks) : "a free device";
  const std::string wanted = job.state() == v1::Job::QUEUED ? devices : "a worker to prepare it";
  if (const Standing owner = line.standing_of(job.owner());
      job.state() == v1::Job::QUEUED && owner.held + ranks > owner.cap.value_or(INT64_MAX)) {
    return fmt::format("its owner may hold {}, and holds {}; it needs {}",
                       counted(*owner.cap, "device"), owner.held, ranks);
  }
  const std::int64_t ahead = line.count_ahead_of(job);
  if (ahead == 0) return fmt::format("it is next in line for {}", wanted);
  return fmt::format("it waits for {}, behind {} with the same needs", wanted,
                     counted(ahead, "job"));
}

}  // namespace

JobRecord JobQueue::find(Tables& tables, JobId id) const {
  std::optional<JobRecord> record = tables.jobs.find(id);
  if (!record || !may_read(caller_, record->job())) fail(Code::kNotFound, "there is no job {}", id);
  return *std::move(record);
}

JobRecord JobQueue::find_own(Tables& tables, JobId id) const {
  JobRecord record = find(tables, id);
  if (!may_see(caller_, record.job().owner()))
    fail(Code::kPermissionDenied, "job {} is {}'s, who has shared it only for reading", id,
         record.job().owner());
  return record;
}

v1::Job JobQueue::get_own(JobId id) const {
  return server_.store.read([&](Tables& tables) { return find_own(tables, id).job(); });
}

void JobQueue::add_obstacles(std::span<v1::Job> jobs) const {
  const std::string of_the_server = server_.obstacle();
  for (v1::Job& job : jobs) {
    if (waits(job)) {
      job.set_obstacle(server_.fleet.roster()->judge(job)->obstacle);
      if (job.state() == v1::Job::QUEUED && job.obstacle().empty() &&
          server_.scorers.lacks_one(job))
        job.set_obstacle(spec::kAwaitsScorer);
    }
    const bool is_live = waits(job) || job.state() == v1::Job::RUNNING;
    if (is_live && !of_the_server.empty()) job.set_obstacle(of_the_server);
  }
}

v1::Job JobQueue::with_obstacle(v1::Job job) const {
  add_obstacles({&job, 1});
  return job;
}

JobId JobQueue::id_of(const std::string& name) const {
  const std::string run_name = name.starts_with("jobs/") ? name.substr(5) : "";
  if (JobId id = 0; run_name.empty() || absl::SimpleAtoi(run_name, &id)) return job_id(name);
  const std::vector<JobId> ids = server_.store.read([&](Tables& tables) {
    const std::vector<JobId> own = tables.jobs.named(run_name, caller_.user());
    return own.empty() && sees_every_job(caller_) ? tables.jobs.named(run_name, std::nullopt) : own;
  });
  if (ids.empty())
    fail(Code::kNotFound, "there is no job with the id or the name {:?}; `hone jobs` lists them",
         run_name);
  if (ids.size() > 1)
    refuse("several jobs have the name {:?}, such as {}; give the id", run_name,
           fmt::join(ids, ", "));
  return ids.front();
}

Ancestor JobQueue::find_ancestor(const spec::JobReference& reference) const {
  const JobId id = id_of("jobs/" + reference.job);
  Ancestor found = server_.store.read(
      [&](Tables& tables) { return Ancestor{find(tables, id), tables.jobs.resume_point(id)}; });
  if (reference.step) found.checkpoint = checkpoint(id, *reference.step);
  if (found.record.job().owner() != caller_.user()) found.record.clear_encrypted_hub_token();
  return found;
}

Submission JobQueue::check(const v1::Job& given) const {
  if (!given.spec().hub_token().empty() && !server_.shares_key()) {
    fail(Code::kFailedPrecondition,
         "hub_token needs all of this service's servers to have the same --secret_key_file, and "
         "they differ");
  }
  return check_submission(given, std::bind_front(&JobQueue::find_ancestor, this),
                          server_.secret_key);
}

JobRecord JobQueue::create(const Submission& submission, const std::string& request_id) const {
  std::optional<JobRecord> earlier;
  const auto make = [&](Tables& tables) -> std::optional<JobRecord> {
    earlier = tables.jobs.find_by_request(caller_.user(), request_id);
    if (earlier) return std::nullopt;
    server_.require_room(tables, caller_.user(),
                         static_cast<std::int64_t>(submission.record.ByteSizeLong()));
    return submission.record;
  };
  const std::optional<JobRecord> created = server_.change(
      make, [&](JobChange& change) { change.create(caller_, request_id, submission.notices); });
  return created ? *created : *earlier;
}

v1::Job JobQueue::submit(const v1::SubmitJobRequest& request,
                         const std::vector<std::string>& notices) const {
  if (request.job().kind() == v1::Job::CHAT) refuse("only the server makes a job of the kind CHAT");
  const std::string fingerprint = sha256(canonical_bytes(request.job()));
  std::optional<JobRecord> record = server_.store.read([&](Tables& tables) {
    return tables.jobs.find_by_request(caller_.user(), request.request_id());
  });
  if (!record) {
    // The user's text is checked outside the store's lock.
    Submission submission = check(request.job());
    submission.record.set_request_sha256(fingerprint);
    submission.notices.insert(submission.notices.begin(), notices.begin(), notices.end());
    record = create(submission, request.request_id());
  }
  if (!record->damaged() && record->request_sha256() != fingerprint) {
    fail(Code::kAlreadyExists, "the request id '{}' belongs to another job, {}",
         request.request_id(), record->job().name());
  }
  return with_obstacle(record->job());
}

std::optional<std::string> JobQueue::recent_request(const std::string& prefix, Seconds age) const {
  return server_.store.read([&](Tables& tables) {
    const std::optional<std::string> id = tables.jobs.last_request(caller_.user(), prefix);
    const auto record = tables.jobs.find_by_request(caller_.user(), id.value_or(""));
    const double oldest = seconds_of(timestamp_now()) - age.count();
    return record && record->job().state() != v1::Job::CANCELLED &&
                   seconds_of(record->job().create_time()) > oldest
               ? id
               : std::nullopt;
  });
}

v1::Job JobQueue::get(JobId id) const {
  v1::Job job = with_obstacle(server_.store.read([&](Tables& tables) {
    JobRecord record = find(tables, id);
    if (waits(record.job()))
      record.mutable_job()->set_waiting_reason(describe_place(record, tables.line));
    return record.job();
  }));
  if (!job.obstacle().empty()) job.set_waiting_reason(job.obstacle());
  return job;
}

// No index finds a text, so that is looked for among a few jobs at a time, and others get their
// turn.
std::vector<v1::Job> JobQueue::search(const JobFilter& filter, JobId before, int limit) const {
  constexpr JobId kJobsAtATime = 5000;
  const bool is_slow = (!filter.search.empty() || filter.metadata) && !filter.reader;
  std::vector<v1::Job> jobs;
  for (bool is_first = true; before > 0 && std::ssize(jobs) != limit; is_first = false) {
    server_.store.read([&](Tables& tables) {
      if (is_slow && is_first) before = std::min(before, tables.jobs.last_id() + 1);
      const JobId first = is_slow ? before - kJobsAtATime : 0;
      const int left = limit < 0 ? limit : limit - static_cast<int>(jobs.size());
      std::ranges::move(tables.jobs.list(filter, first, before, left), std::back_inserter(jobs));
      before = first;
    });
  }
  return jobs;
}

std::vector<v1::Job> JobQueue::list(JobFilter filter, JobId before, int limit) const {
  std::vector<v1::Job> jobs;
  if (!sees_every_job(caller_)) {
    JobFilter shared = filter;
    shared.reader = caller_.user();
    jobs = search(shared, before, limit);
    if (!filter.owner) filter.owner = caller_.user();
  }
  if (may_see(caller_, filter.owner.value_or("")))
    std::ranges::move(search(filter, before, limit), std::back_inserter(jobs));
  if (!sees_every_job(caller_)) {
    std::ranges::sort(jobs, std::greater(), [](const v1::Job& job) { return job_id(job.name()); });
    if (limit >= 0 && std::ssize(jobs) > limit) jobs.resize(limit);
  }
  add_obstacles(jobs);
  return jobs;
}

v1::Job JobQueue::act(JobId id, const std::function<void(JobChange&)>& action) const {
  return with_obstacle(
      server_.change([&](Tables& tables) { return find_own(tables, id); }, action)->job());
}

void JobQueue::score(const v1::SubmitScoresRequest& request) const {
  const JobId id = id_of(request.name());
  const v1::Job job = get_own(id);
  if (request.failure().empty()) return server_.scorers.answer(job, request.scores());
  if (!server_.scorers.dismiss(id, request.scores().rollouts_id())) return;
  act(id, [&](JobChange& change) {
    change.warn(fmt::format("the scorer failed: {:.2000}", request.failure()));
  });
}

JobQueue::Log JobQueue::read_log(JobId id, std::int64_t after_sequence) const {
  // Few enough that a long replay does not keep writers from the store.
  constexpr int kMostEvents = 256;
  Log log;
  server_.store.read([&](Tables& tables) {
    *log.response.mutable_job() = std::move(*find(tables, id).mutable_job());
    std::size_t bytes = 0;
    tables.jobs.read_events(id, after_sequence, [&](v1::Event event) {
      bytes += event.ByteSizeLong();
      *log.response.add_events() = std::move(event);
      return log.is_complete =
                 log.response.events_size() < kMostEvents && bytes < limits::kBatchBytes;
    });
  });
  add_obstacles({log.response.mutable_job(), 1});
  return log;
}

bool JobQueue::read_all(JobId id, std::int64_t after_sequence,
                        const std::function<bool(const v1::Event&)>& visit) const {
  for (;;) {
    const Log log = read_log(id, after_sequence);
    if (!std::ranges::all_of(log.response.events(), visit)) return false;
    if (log.is_complete) return true;
    after_sequence = log.response.events().rbegin()->sequence();
  }
}

std::vector<v1::Event> JobQueue::events_before(JobId id, std::int64_t sequence, int limit) const {
  std::vector<v1::Event> events;
  server_.store.read([&](Tables& tables) {
    find(tables, id);
    std::size_t bytes = 0;
    tables.jobs.read_events_before(id, sequence, [&](v1::Event event) {
      bytes += events.emplace_back(std::move(event)).ByteSizeLong();
      return std::ssize(events) < limit && bytes < limits::kBatchBytes;
    });
  });
  return events;
}

std::vector<v1::Checkpoint> JobQueue::checkpoints(JobId id, std::int64_t after_step,
                                                  int limit) const {
  return server_.store.read([&](Tables& tables) {
    find(tables, id);
    return tables.jobs.checkpoints(id, after_step, limit);
  });
}

v1::Checkpoint JobQueue::checkpoint(JobId id, std::int64_t step) const {
  const std::vector<v1::Checkpoint> next = checkpoints(id, std::max<std::int64_t>(step, 0) - 1, 1);
  if (!next.empty() && next.front().step() == step) return next.front();
  std::vector<std::int64_t> steps;
  for (const v1::Checkpoint& kept : checkpoints(id, -1, -1)) steps.push_back(kept.step());
  fail(Code::kNotFound, "there is no {}/checkpoints/{}; the job has the steps [{}]", job_name(id),
       step, fmt::join(steps, ", "));
}

std::vector<v1::Worker> JobQueue::workers() const {
  server_.share();
  std::vector<v1::Worker> workers = server_.fleet.workers();
  for (v1::Worker& worker : workers) {
    auto& jobs = *worker.mutable_jobs();
    const auto is_hidden = [&](const std::string& name) {
      const auto holding = server_.fleet.holding(job_id(name));
      return !holding || !may_see(caller_, holding->owner);
    };
    jobs.erase(std::remove_if(jobs.begin(), jobs.end(), is_hidden), jobs.end());
  }
  return workers;
}

v1::Worker JobQueue::drain(const std::string& worker, bool draining) const {
  const std::vector<v1::Worker> all = workers();
  const auto found = std::ranges::find(all, worker, &v1::Worker::name);
  server_.store.write([&](Tables& tables) {
    if (found == all.end() && (draining || !tables.fleet.is_drained(worker)))
      fail(Code::kNotFound, "{} is not connected", worker);
    tables.fleet.set_drained(worker, draining);
  });
  server_.store.read([&](Tables& tables) { server_.fleet.set_draining(tables.fleet.drained()); });
  server_.bus.publish(topic::kMembers);
  server_.bus.publish(topic::kWaitingJobs);
  v1::Worker changed = found == all.end() ? v1::Worker() : *found;
  changed.set_name(worker);
  changed.set_draining(draining);
  return changed;
}

}  // namespace hone::server
