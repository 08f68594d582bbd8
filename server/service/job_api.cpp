#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "common/base/proto_json.h"
#include "common/base/stopwatch.h"
#include "common/spec/rollouts.h"
#include "server/service/api.h"
#include "server/service/job_queue.h"
#include "server/service/page.h"
#include "server/service/users.h"

namespace hone::server {
namespace {

// How often a quiet stream looks for a client that has left, or an obstacle that has.
constexpr std::chrono::seconds kQuietLook{1};
// How often a scorer without answers hears that it still is one.
constexpr Seconds kScorersBeat{0.5};

// A client that can end its own program has first say, as it knows at which answer that hangs.
void dismiss_if_late(const JobQueue& queue, const std::string& job,
                     const Scorers::Attachment& scorer, double seconds) {
  constexpr double kMarginSeconds = 3;
  const std::optional<v1::Rollouts> late = scorer.overdue(Seconds(seconds + kMarginSeconds));
  if (!late) return;
  v1::SubmitScoresRequest request;
  request.set_name(job);
  request.mutable_scores()->set_rollouts_id(late->id());
  request.set_failure(
      fmt::format("it took more than {:g} s (reward_timeout_seconds) for the answers to {}",
                  seconds, describe_rows(*late)));
  queue.score(request);
  fail(Code::kAborted, "the scorer failed: {}", request.failure());
}

JobFilter filter_of(const v1::ListJobsRequest& request) {
  JobFilter filter{.states = {request.states().begin(), request.states().end()},
                   .kind = request.kind(),
                   .search = request.search()};
  if (!request.owner().empty()) filter.owner = request.owner();
  if (!request.metadata().empty())
    filter.metadata.emplace(request.metadata().begin(), request.metadata().end());
  return filter;
}

void drop_bulk(v1::Job& job) {
  job.clear_inputs();
  job.clear_generation();
}

// The job and the step, which is -1 if the name has none.
std::pair<JobId, std::int64_t> parse_checkpoint_name(const JobQueue& queue,
                                                     const std::string& name) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(name, absl::MaxSplits("/checkpoints/", 1));
  std::int64_t step = 0;
  return {queue.id_of(parts.first), absl::SimpleAtoi(parts.second, &step) ? step : -1};
}

v1::Job act_on(const Call& call, const std::string& name, void (JobChange::*action)()) {
  const JobQueue queue(call.server, call.caller);
  return queue.act(queue.id_of(name), action);
}

}  // namespace

v1::Job answer(const Call& call, const v1::SubmitJobRequest& request) {
  return JobQueue(call.server, call.caller).submit(request);
}

v1::Job answer(const Call& call, const v1::GetJobRequest& request) {
  const JobQueue queue(call.server, call.caller);
  return queue.get(queue.id_of(request.name()));
}

v1::Job answer(const Call& call, const v1::CancelJobRequest& request) {
  return act_on(call, request.name(), &JobChange::cancel);
}

v1::Job answer(const Call& call, const v1::PauseJobRequest& request) {
  return act_on(call, request.name(), &JobChange::pause);
}

v1::Job answer(const Call& call, const v1::ResumeJobRequest& request) {
  return act_on(call, request.name(), &JobChange::resume);
}

v1::Job answer(const Call& call, const v1::ShareJobRequest& request) {
  const JobQueue queue(call.server, call.caller);
  const JobId id = queue.id_of(request.name());
  queue.get_own(id);
  for (const std::string& name :
       std::set(request.add_readers().begin(), request.add_readers().end()))
    require_user(call.server, name);
  return queue.act(id, [&](JobChange& change) { change.share(request); });
}

Empty answer(const Call& call, const v1::DeleteJobRequest& request) {
  try {
    act_on(call, request.name(), &JobChange::remove);
  } catch (const Error& error) {
    if (error.code() != Code::kNotFound || !request.allow_missing()) throw;
  }
  return {};
}

v1::ListJobsResponse answer(const Call& call, const v1::ListJobsRequest& request) {
  const Page page(request);
  std::vector<v1::Job> jobs =
      JobQueue(call.server, call.caller)
          .list(filter_of(request), page.after_number(INT64_MAX), page.to_fetch());
  std::ranges::for_each(jobs, drop_bulk);
  v1::ListJobsResponse response;
  response.set_next_page_token(page.fill(*response.mutable_jobs(), jobs,
                                         [](const v1::Job& job) { return job_id(job.name()); }));
  return response;
}

// A watcher reads the store at its own pace, so a slow one holds up nothing but itself.
void answer(const Call& call, const v1::WatchJobRequest& request,
            const Send<v1::WatchJobResponse>& send) {
  const JobQueue queue(call.server, call.caller);
  const JobId id = queue.id_of(request.name());
  Bus::Subscription news(call.server.bus, id);
  std::int64_t cursor = request.after_sequence();
  for (std::optional<v1::WatchJobResponse> last;; call.require_present()) {
    auto [response, is_complete] = queue.read_log(id, cursor);
    drop_bulk(*response.mutable_job());
    if (!response.events().empty()) cursor = response.events().rbegin()->sequence();
    if (!response.events().empty() || !last ||
        canonical_bytes(response.job()) != canonical_bytes(last->job()))
      send(response);
    last = std::move(response);
    if (!is_complete) continue;
    if (request.stop_at_end() || is_final(last->job().state())) return;
    news.wait_for(kQuietLook);
  }
}

void answer(const Call& call, const v1::WatchRolloutsRequest& request,
            const Send<v1::WatchRolloutsResponse>& send) {
  ServerState& server = call.server;
  const JobQueue queue(server, call.caller);
  const JobId id = queue.id_of(request.name());
  const v1::JobSpec spec = queue.get_own(id).spec();
  if (!spec::needs_scorer(spec))
    fail(Code::kFailedPrecondition, "job {} has no reward_command, and no reward_funcs", id);
  Bus::Subscription news(server.bus, id);
  Scorers::Attachment scorer(server.scorers, id);
  server.bus.publish(topic::kWaitingJobs);

  for (std::optional<Stopwatch> quiet;; news.wait_for(kScorersBeat)) {
    call.require_present();
    dismiss_if_late(queue, request.name(), scorer, spec.reward_timeout_seconds());
    v1::WatchRolloutsResponse response;
    if (auto rollouts = scorer.take()) *response.mutable_rollouts() = *std::move(rollouts);
    if (!response.has_rollouts() && quiet && Seconds(quiet->seconds()) < kScorersBeat) continue;
    if (!response.has_rollouts() && is_final(queue.get(id).state())) return;
    send(response);
    quiet.emplace();
  }
}

Empty answer(const Call& call, const v1::SubmitScoresRequest& request) {
  JobQueue(call.server, call.caller).score(request);
  return {};
}

v1::ListCheckpointsResponse answer(const Call& call, const v1::ListCheckpointsRequest& request) {
  const Page page(request);
  const JobQueue queue(call.server, call.caller);
  const auto checkpoints =
      queue.checkpoints(queue.id_of(request.parent()), page.after_number(-1), page.to_fetch());
  v1::ListCheckpointsResponse response;
  response.set_next_page_token(
      page.fill(*response.mutable_checkpoints(), checkpoints, &v1::Checkpoint::step));
  return response;
}

v1::Checkpoint answer(const Call& call, const v1::GetCheckpointRequest& request) {
  const JobQueue queue(call.server, call.caller);
  const auto [id, step] = parse_checkpoint_name(queue, request.name());
  return queue.checkpoint(id, step);
}

Empty answer(const Call& call, const v1::DeleteCheckpointRequest& request) {
  const JobQueue queue(call.server, call.caller);
  const auto [id, step] = parse_checkpoint_name(queue, request.name());
  queue.act(id, [step = step](JobChange& change) { change.remove_checkpoint(step); });
  return {};
}

v1::ListWorkersResponse answer(const Call& call, const v1::ListWorkersRequest& request) {
  const Page page(request);
  std::vector<v1::Worker> workers = JobQueue(call.server, call.caller).workers();
  std::erase_if(workers, [&](const v1::Worker& worker) { return worker.name() <= page.after(); });
  v1::ListWorkersResponse response;
  response.set_next_page_token(page.fill(*response.mutable_workers(), workers, &v1::Worker::name));
  return response;
}

v1::Worker answer(const Call& call, const v1::DrainWorkerRequest& request) {
  return JobQueue(call.server, call.caller).drain(request.name(), !request.undo());
}

}  // namespace hone::server
