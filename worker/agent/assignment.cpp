#include "worker/agent/assignment.h"

#include <spdlog/spdlog.h>

#include <atomic>

#include "common/base/stop.h"
#include "common/formats/checkpoint_folder.h"
#include "common/tasks/task.h"
#include "data/prepare/report.h"
#include "worker/agent/child.h"
#include "worker/agent/staging.h"

namespace hone::agent {
namespace {

using namespace std::chrono_literals;
using v1::Interruption;
using Outcome = v1::FinishLeaseRequest;

// How long a worker that is stopping waits for a server that does not answer.
constexpr double kLastPatienceSeconds = 10;
// How long a job keeps its device for a scorer that may only be connecting again.
constexpr double kScorersGraceSeconds = 5;

// The server has no room for a file, so no other worker could store it either.
struct StorageFull : Error {
  using Error::Error;
};

Interruption::Cause cause_of(Code code) {
  const bool is_the_jobs_fault = code == Code::kInvalidArgument || code == Code::kNotFound ||
                                 code == Code::kPermissionDenied ||
                                 code == Code::kFailedPrecondition;
  if (is_the_jobs_fault) return Interruption::JOB_FAULT;
  return code == Code::kDataLoss ? Interruption::DAMAGED_FILE : Interruption::CRASHED;
}

class Assignment {
 public:
  Assignment(const Context& context, const v1::ClaimJobResponse& claim, Slot* slot,
             const std::stop_token& shutdown)
      : context_(context),
        claim_(claim),
        slot_(slot),
        shutdown_(shutdown),
        transfers_(context.connection, claim.lease().id()),
        keeper_(context, claim, work_, [this](Interruption::Cause cause) { ask_to_leave(cause); }),
        on_shutdown_(shutdown, [this] { ask_to_leave(Interruption::WORKER_STOPPED); }),
        deadline_([this](const std::stop_token& done) { bound_shutdown(done); }) {}

  bool run() {
    Outcome outcome;
    try {
      outcome = work();
    } catch (const StorageFull& error) {
      *outcome.mutable_interruption() = interruption(Interruption::STORAGE_FULL, error.what());
    } catch (const NeedsSmallerLayout& error) {
      *outcome.mutable_interruption() = interruption(Interruption::OUT_OF_MEMORY, error.what());
    } catch (const LacksScorer&) {
      auto none = Interruption::CAUSE_UNSPECIFIED;
      leaving_for_.compare_exchange_strong(none, Interruption::NO_SCORER);
      *outcome.mutable_interruption() = departure();
    } catch (const std::exception& exception) {
      *outcome.mutable_interruption() = explain(to_error(exception));
    }
    // What was logged before a failure often says what led to it.
    try {
      keeper_.flush(stop_);
    } catch (const Error&) {
      const std::optional<Error> failure = keeper_.failure();
      if (failure && failure->code() == Code::kAborted) throw Error(*failure);
      outcome.Clear();
      *outcome.mutable_interruption() =
          failure ? interruption(Interruption::CRASHED, failure->what()) : departure();
    }
    finish(outcome);
    return has_stepped_ || outcome.interruption().cause() != Interruption::CRASHED;
  }

 private:
  // Until a step is done there is nothing to save.
  void ask_to_leave(Interruption::Cause cause) {
    auto none = Interruption::CAUSE_UNSPECIFIED;
    if (!leaving_for_.compare_exchange_strong(none, cause)) return;
    (has_stepped_ ? leave_ : work_).request_stop();
  }

  Interruption departure() const {
    const Interruption::Cause cause = leaving_for_;
    if (cause == Interruption::PAUSED) return interruption(cause, "it was paused");
    if (cause == Interruption::NO_SCORER) return interruption(cause, "its scorer has gone");
    if (cause == Interruption::PREEMPTED)
      return interruption(cause, "it made room for a higher priority");
    const bool is_ours =
        cause == Interruption::WORKER_STOPPED || claim_.job().spec().num_processes() == 1;
    return interruption(
        Interruption::WORKER_STOPPED,
        (is_ours ? context_.identity.name() : "another rank's worker") + " was stopped");
  }

  void bound_shutdown(const std::stop_token& done) {
    for (Stopwatch since_shutdown; sleep_for(100ms, done);) {
      if (!shutdown_.stop_requested()) since_shutdown = {};
      const double waited = since_shutdown.seconds();
      if (shutdown_.stop_requested() && (waited > context_.stop_seconds ||
                                         keeper_.seconds_without_answer() > kLastPatienceSeconds)) {
        work_.request_stop();
      }
    }
  }

  Outcome work() {
    const TemporaryFolder folder(context_.work_dir / "jobs");
    const auto warn = [&](const std::string& text) {
      keeper_.post(message_event(v1::Event::Message::WARNING, text), stop_);
    };
    Staged staged = stage(context_, claim_, transfers_, folder.path(), warn, stop_);
    internal::Task& task = staged.task;
    task.set_rank(claim_.lease().rank());
    Outcome outcome;
    if (slot_ && task.job().kind() == v1::Job::TRAIN && data::is_outdated(task.prepared_dir())) {
      *outcome.mutable_interruption() =
          interruption(Interruption::OUTDATED, "an earlier version of Hone tokenised its rows");
      return outcome;
    }

    const auto on_located = [&](const internal::Task& located) {
      task = located;
      for (const std::string& repository : task.repositories())
        staged.in_use.push_back(context_.cache.use(repository));
    };
    ChatRelay chats(context_, claim_.lease(), transfers_, folder.path() / "guests");
    const Supervision supervision{.keeper = keeper_,
                                  .stop = stop_,
                                  .leave = leave_.get_token(),
                                  .on_step = [&] { has_stepped_ = true; },
                                  .on_located = on_located,
                                  .publish = std::bind_front(&Assignment::publish, this),
                                  .upload_share = std::bind_front(&Assignment::upload_share, this),
                                  .score = std::bind_front(&Assignment::score, this),
                                  .chats = chats};
    auto child = std::make_unique<ChildProcess>("/proc/self/exe", "prepare");
    std::optional<Done> done = run_child(*child, internal::Task(task), supervision);
    if (slot_ && done) {
      *task.mutable_device() = slot_->device;
      *task.mutable_verdict() = slot_->verdict;
      child = slot_->idle_trainer.take();
      task.set_rank_address(context_.identity.rank_address());
      if (task.rank() > 0) task.set_meeting_place(keeper_.meeting_place(stop_));
      done = run_child(*child, task, supervision);
    }
    if (!done) {
      *outcome.mutable_interruption() = departure();
      return outcome;
    }
    if (task.rank() > 0) return outcome;
    // The profiler and the ranks' libraries stay attached to a process, and would slow its next
    // job.
    const v1::JobSpec& spec = task.job().spec();
    const bool is_fit = !stop_.stop_requested() && !spec.profile() && spec.num_processes() == 1 &&
                        spec.zero_stage() == 0;
    if (slot_ && is_fit) slot_->idle_trainer.keep(std::move(child));
    *outcome.mutable_summary() = task.job().summary();
    outcome.mutable_summary()->MergeFrom(done->summary);
    *outcome.mutable_files() = describe_folder(task.output_dir(), stop_);
    upload(task.output_dir(), outcome.files());
    outcome.mutable_files()->MergeFrom(done->adopted);
    return outcome;
  }

  Interruption explain(const Error& error) const {
    if (error.code() == Code::kResourceExhausted) context_.cache.trim(0);
    return interruption(cause_of(error.code()), error.what());
  }

  v1::Scores score(const v1::Rollouts& rollouts, const std::stop_token& stop) const try {
    v1::RequestScoresRequest request;
    *request.mutable_lease() = claim_.lease();
    *request.mutable_rollouts() = rollouts;
    for (std::optional<Stopwatch> alone; !alone || alone->seconds() < kScorersGraceSeconds;) {
      const auto response = context_.connection.call(&Stub::RequestScores, request, stop);
      if (response.has_scores()) return response.scores();
      if (response.has_scorer()) alone.reset();
      if (!response.has_scorer() && !alone) alone.emplace();
    }
    return {};
  } catch (const Error& error) {
    if (error.code() != Code::kCancelled) throw;
    return {};
  }

  // The event follows those up to its step, which were posted before this began.
  void publish(const internal::TaskUpdate::CheckpointWritten& written, const Files& adopted) {
    const Stopwatch watch;
    v1::Event event;
    v1::Checkpoint& checkpoint = *event.mutable_checkpoint() = written.checkpoint();
    *checkpoint.mutable_files() =
        seal_checkpoint(written.folder(), adopted, checkpoint.interim(), stop_);
    upload(written.folder(), checkpoint.files());
    checkpoint.mutable_files()->MergeFrom(adopted);
    checkpoint.set_save_seconds(checkpoint.save_seconds() + watch.seconds());
    keeper_.post(event, stop_);
    // The server then lets go of all other uploads, so none may begin before that.
    keeper_.flush(stop_);
    fs::remove_all(written.folder());
  }

  // The lease may end once rank 0 has the last share, so this rank's messages go first.
  Files upload_share(const fs::path& folder) {
    Files files = describe_folder(folder, stop_);
    upload(folder, files);
    keeper_.flush(stop_);
    fs::remove_all(folder);
    return files;
  }

  void upload(const fs::path& folder, const Files& files) const try {
    for (const v1::File& file : files) transfers_.upload(folder / file.path(), file, stop_);
  } catch (const Error& error) {
    if (error.code() == Code::kResourceExhausted) throw StorageFull(error.code(), error.what());
    throw;
  }

  void finish(Outcome& outcome) const {
    *outcome.mutable_lease() = claim_.lease();
    spdlog::info("{}: {}", claim_.job().name(),
                 outcome.has_interruption() ? outcome.interruption().reason() : "done");
    const auto send = [&](const rpc::Connection& connection, const std::stop_token& stop) {
      connection.call(&Stub::FinishLease, outcome, stop);
    };
    try {
      outwait_full_disk([&] { send(context_.connection, shutdown_); }, shutdown_);
    } catch (const Error& error) {
      if (error.code() != Code::kCancelled) throw;
      send(context_.connection.with_patience(2s), {});
    }
  }

  const Context& context_;
  const v1::ClaimJobResponse& claim_;
  Slot* slot_;
  std::stop_token shutdown_;
  rpc::Transfers transfers_;

  // Stopped to give the work up at once, and to have it save first.
  std::stop_source work_;
  std::stop_source leave_;
  std::stop_token stop_ = work_.get_token();
  std::atomic<Interruption::Cause> leaving_for_ = Interruption::CAUSE_UNSPECIFIED;
  std::atomic<bool> has_stepped_ = false;

  LeaseKeeper keeper_;
  std::stop_callback<std::function<void()>> on_shutdown_;
  std::jthread deadline_;
};

}  // namespace

bool carry_out(const Context& context, const v1::ClaimJobResponse& claim, Slot* slot,
               const std::stop_token& stop) {
  const std::string& job = claim.job().name();
  spdlog::info("{}: {}", job, slot ? "running on " + slot->device.id() : "preparing");
  bool went_well = true;
  try {
    went_well = Assignment(context, claim, slot, stop).run();
  } catch (const Error& error) {
    spdlog::log(error.code() == Code::kAborted ? spdlog::level::info : spdlog::level::warn,
                "{}: {}", job, error.what());
  }
  context.cache.trim(context.cache_bytes);
  return went_well;
}

}  // namespace hone::agent
