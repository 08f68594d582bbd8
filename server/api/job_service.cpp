#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "common/base/proto_json.h"
#include "common/base/stopwatch.h"
#include "common/spec/rollouts.h"
#include "hone/v1/job_service.grpc.pb.h"
#include "server/api/page.h"
#include "server/api/services.h"
#include "server/job_queue.h"

namespace hone::server {
namespace {

using grpc::ServerContext;
using grpc::Status;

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

class JobService final : public v1::JobService::Service {
 public:
  JobService(Authorizer& authorizer, ServerState& server)
      : authorizer_(authorizer), server_(server) {}

  Status SubmitJob(ServerContext* context, const v1::SubmitJobRequest* request,
                   v1::Job* job) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      *job = JobQueue(server_, caller).submit(*request);
    });
  }

  Status GetJob(ServerContext* context, const v1::GetJobRequest* request, v1::Job* job) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      const JobQueue queue(server_, caller);
      *job = queue.get(queue.id_of(request->name()));
    });
  }

  Status CancelJob(ServerContext* context, const v1::CancelJobRequest* request,
                   v1::Job* job) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      const JobQueue queue(server_, caller);
      *job = queue.act(queue.id_of(request->name()), &JobChange::cancel);
    });
  }

  Status PauseJob(ServerContext* context, const v1::PauseJobRequest* request,
                  v1::Job* job) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      const JobQueue queue(server_, caller);
      *job = queue.act(queue.id_of(request->name()), &JobChange::pause);
    });
  }

  Status ResumeJob(ServerContext* context, const v1::ResumeJobRequest* request,
                   v1::Job* job) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      const JobQueue queue(server_, caller);
      *job = queue.act(queue.id_of(request->name()), &JobChange::resume);
    });
  }

  Status DeleteJob(ServerContext* context, const v1::DeleteJobRequest* request,
                   google::protobuf::Empty*) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      try {
        const JobQueue queue(server_, caller);
        queue.act(queue.id_of(request->name()), &JobChange::remove);
      } catch (const Error& error) {
        if (error.code() != Code::kNotFound || !request->allow_missing()) throw;
      }
    });
  }

  Status ListJobs(ServerContext* context, const v1::ListJobsRequest* request,
                  v1::ListJobsResponse* response) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      const Page page(*request);
      std::vector<v1::Job> jobs =
          JobQueue(server_, caller)
              .list(filter_of(*request), page.after_number(INT64_MAX), page.to_fetch());
      std::ranges::for_each(jobs, drop_bulk);
      response->set_next_page_token(page.fill(
          *response->mutable_jobs(), jobs, [](const v1::Job& job) { return job_id(job.name()); }));
    });
  }

  // A watcher reads the store at its own pace, so a slow one holds up nothing but itself.
  Status WatchJob(ServerContext* context, const v1::WatchJobRequest* request,
                  grpc::ServerWriter<v1::WatchJobResponse>* stream) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      const JobId id = JobQueue(server_, caller).id_of(request->name());
      Notifier::Subscription news(server_.notifier, id);
      std::int64_t cursor = request->after_sequence();
      for (std::string last_sent;; authorizer_.require_present(context, caller)) {
        auto [response, is_complete] = JobQueue(server_, caller).read_log(id, cursor);
        drop_bulk(*response.mutable_job());
        const std::string job = canonical_bytes(response.job());
        const bool changed = std::exchange(last_sent, job) != job;
        if (!response.events().empty()) cursor = response.events().rbegin()->sequence();
        if ((changed || !response.events().empty()) && !stream->Write(response)) {
          fail(Code::kCancelled, "the stream was closed");
        }
        if (!is_complete) continue;
        if (request->stop_at_end() || is_final(response.job().state())) return;
        news.wait_for(kQuietLook);
      }
    });
  }

  Status WatchRollouts(ServerContext* context, const v1::WatchRolloutsRequest* request,
                       grpc::ServerWriter<v1::WatchRolloutsResponse>* stream) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      const JobQueue queue(server_, caller);
      const JobId id = queue.id_of(request->name());
      const v1::JobSpec spec = queue.get(id).spec();
      if (!spec::needs_scorer(spec))
        fail(Code::kFailedPrecondition, "job {} has no reward_command, and no reward_funcs", id);
      Notifier::Subscription news(server_.notifier, id);
      Scorers::Attachment scorer(server_.scorers, id);
      server_.notifier.notify(ServerState::kWaitingJobs);
      for (std::optional<Stopwatch> quiet;; news.wait_for(kScorersBeat)) {
        authorizer_.require_present(context, caller);
        dismiss_if_late(queue, request->name(), scorer, spec.reward_timeout_seconds());
        v1::WatchRolloutsResponse response;
        if (auto rollouts = scorer.take()) *response.mutable_rollouts() = *std::move(rollouts);
        if (!response.has_rollouts() && quiet && Seconds(quiet->seconds()) < kScorersBeat) continue;
        if (!response.has_rollouts() && is_final(queue.get(id).state())) return;
        if (!stream->Write(response)) fail(Code::kCancelled, "the stream was closed");
        quiet.emplace();
      }
    });
  }

  Status SubmitScores(ServerContext* context, const v1::SubmitScoresRequest* request,
                      google::protobuf::Empty*) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      JobQueue(server_, caller).score(*request);
    });
  }

  Status ListCheckpoints(ServerContext* context, const v1::ListCheckpointsRequest* request,
                         v1::ListCheckpointsResponse* response) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      const Page page(*request);
      const JobQueue queue(server_, caller);
      const auto checkpoints =
          queue.checkpoints(queue.id_of(request->parent()), page.after_number(-1), page.to_fetch());
      response->set_next_page_token(
          page.fill(*response->mutable_checkpoints(), checkpoints, &v1::Checkpoint::step));
    });
  }

  Status GetCheckpoint(ServerContext* context, const v1::GetCheckpointRequest* request,
                       v1::Checkpoint* checkpoint) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      const JobQueue queue(server_, caller);
      const auto [id, step] = parse_checkpoint_name(queue, request->name());
      *checkpoint = queue.checkpoint(id, step);
    });
  }

  Status DeleteCheckpoint(ServerContext* context, const v1::DeleteCheckpointRequest* request,
                          google::protobuf::Empty*) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      const JobQueue queue(server_, caller);
      const auto [id, step] = parse_checkpoint_name(queue, request->name());
      queue.act(id, [step = step](JobChange& change) { change.remove_checkpoint(step); });
    });
  }

  Status ListWorkers(ServerContext* context, const v1::ListWorkersRequest* request,
                     v1::ListWorkersResponse* response) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      const Page page(*request);
      std::vector<v1::Worker> workers = JobQueue(server_, caller).workers();
      std::erase_if(workers,
                    [&](const v1::Worker& worker) { return worker.name() <= page.after(); });
      response->set_next_page_token(
          page.fill(*response->mutable_workers(), workers, &v1::Worker::name));
    });
  }

  Status DrainWorker(ServerContext* context, const v1::DrainWorkerRequest* request,
                     v1::Worker* worker) override {
    return authorizer_.serve(context, __func__, [&](const Caller& caller) {
      *worker = JobQueue(server_, caller).drain(request->name(), !request->undo());
    });
  }

 private:
  Authorizer& authorizer_;
  ServerState& server_;
};

}  // namespace

std::unique_ptr<grpc::Service> make_job_service(Authorizer& authorizer, ServerState& server) {
  return std::make_unique<JobService>(authorizer, server);
}

}  // namespace hone::server
