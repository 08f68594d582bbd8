#include "worker/agent/assignment.h"

#include <spdlog/spdlog.h>

#include <csignal>
#include <future>

#include "common/channel.h"
#include "common/jobs.h"
#include "common/process.h"
#include "common/stop.h"
#include "worker/agent/lease_keeper.h"
#include "worker/agent/staging.h"

namespace hone::agent {
namespace {

using namespace std::chrono_literals;
using Files = google::protobuf::RepeatedPtrField<v1::File>;
using internal::TaskUpdate;
using Outcome = v1::FinishLeaseRequest;
using Stub = v1::WorkerService::Stub;

// Another try, perhaps on another worker, cannot help with these.
bool is_the_jobs_fault(Code code) {
  return code == Code::kInvalidArgument || code == Code::kNotFound ||
         code == Code::kPermissionDenied || code == Code::kFailedPrecondition;
}

class Assignment {
 public:
  Assignment(const Context& context, const v1::ClaimJobResponse& claim,
             const std::optional<v1::Device>& device, const std::stop_token& shutdown)
      : context_(context),
        claim_(claim),
        device_(device),
        shutdown_(shutdown),
        on_shutdown_(shutdown, [this] { work_.request_stop(); }),
        keeper_(context, claim, work_) {}

  void run() {
    Outcome outcome;
    try {
      outcome = work();
    } catch (const std::exception& exception) {
      outcome = explain(to_error(exception));
    }
    *outcome.mutable_lease() = claim_.lease();
    spdlog::info("{}: {}{}{}", claim_.job().name(), Outcome::Outcome_Name(outcome.outcome()),
                 outcome.reason().empty() ? "" : ": ", outcome.reason());
    try {
      context_.connection.call(*context_.stub, &Stub::FinishLease, outcome, shutdown_);
    } catch (const Error& error) {
      if (error.code() != Code::kCancelled) throw;
      // A worker that is stopping gives a server that is away only a moment.
      context_.connection.with_patience(2s).call(*context_.stub, &Stub::FinishLease, outcome);
    }
  }

 private:
  Outcome work() {
    const TemporaryFolder folder(context_.work_dir / "jobs");
    const auto say = [&](const std::string& text) {
      keeper_.post(message_event(v1::Event::Message::INFO, text), stop_);
    };
    internal::Task task = stage(context_, claim_, folder.path(), say, stop_);
    if (device_) *task.mutable_device() = *device_;

    Outcome outcome;
    *outcome.mutable_summary() = task.job().summary();
    outcome.mutable_summary()->MergeFrom(supervise(task));
    *outcome.mutable_files() = upload(task.output_dir());
    keeper_.flush(stop_);
    outcome.set_outcome(Outcome::SUCCEEDED);
    return outcome;
  }

  Outcome explain(Error error) {
    // What was logged before the failure often says what led to it.
    try {
      keeper_.flush(stop_);
    } catch (const Error&) {
      error = keeper_.failure().value_or(error);
    }
    Outcome outcome;
    outcome.set_outcome(is_the_jobs_fault(error.code()) ? Outcome::FAILED : Outcome::CRASHED);
    outcome.set_reason(error.what());
    if (error.code() == Code::kAborted) throw std::move(error);
    if (shutdown_.stop_requested() && outcome.outcome() == Outcome::CRASHED) {
      outcome.set_outcome(Outcome::RELEASED);
      outcome.set_reason(context_.identity.name() + " was stopped");
    }
    return outcome;
  }

  v1::Summary supervise(const internal::Task& task) {
    const std::string name = device_ ? "the trainer" : "the preparation";
    auto [ours, theirs] = Channel::make_pair();
    Process child(
        device_ ? sibling_program("hone-trainer") : fs::path("/proc/self/exe"),
        {fmt::format("--log_level={}", spdlog::level::to_string_view(spdlog::get_level())),
         device_ ? "run" : "prepare"},
        std::move(theirs));
    const std::stop_callback on_stop(stop_, [&] { child.signal(SIGKILL); });
    Channel channel(std::move(ours));
    channel.send(task);

    // Its destructor waits, so a checkpoint that was written is sent even if the child then fails.
    std::future<void> sending;
    TaskUpdate update;
    while (channel.receive(update) && !update.has_done() && !update.has_failure()) {
      if (sending.valid() &&
          (update.has_checkpoint() || sending.wait_for(0s) != std::future_status::timeout)) {
        sending.get();
      }
      if (update.has_event()) keeper_.post(update.event(), stop_);
      if (update.has_step()) keeper_.set_step(update.step());
      if (update.has_checkpoint()) {
        sending = std::async(std::launch::async, &Assignment::publish, this, update.checkpoint());
        channel.send(internal::Proceed());
      }
    }
    if (sending.valid()) sending.get();
    throw_if_stopped(stop_);
    if (update.has_done()) return update.done();
    if (update.has_failure()) {
      throw Error(static_cast<Code>(update.failure().code()), update.failure().message());
    }
    fail(Code::kInternal, "{} {}", name, child.wait());
  }

  // The event follows those up to its step, which were posted before this began.
  void publish(const TaskUpdate::CheckpointWritten& written) {
    v1::Event event;
    v1::Checkpoint& checkpoint = *event.mutable_checkpoint();
    checkpoint.set_step(written.step());
    checkpoint.set_best_step(written.best_step());
    *checkpoint.mutable_files() = upload(written.folder());
    keeper_.post(event, stop_);
    // Publishing ends the reservation, so it must be over before the next one is made.
    keeper_.flush(stop_);
    fs::remove_all(written.folder());
  }

  Files upload(const fs::path& folder) const {
    v1::ReserveFilesRequest request;
    *request.mutable_lease() = claim_.lease();
    for (const std::string& name : list_files(folder)) {
      *request.add_files() = rpc::describe_file(folder / name, name, stop_);
    }
    context_.connection.call(*context_.stub, &Stub::ReserveFiles, request, stop_);
    for (const v1::File& file : request.files()) {
      context_.transfers.upload(folder / file.path(), file, stop_);
    }
    return request.files();
  }

  const Context& context_;
  const v1::ClaimJobResponse& claim_;
  const std::optional<v1::Device>& device_;
  std::stop_token shutdown_;
  // Stopped when the worker stops or the lease is lost.
  std::stop_source work_;
  std::stop_token stop_ = work_.get_token();
  std::stop_callback<std::function<void()>> on_shutdown_;
  LeaseKeeper keeper_;
};

}  // namespace

void carry_out(const Context& context, const v1::ClaimJobResponse& claim,
               const std::optional<v1::Device>& device, const std::stop_token& stop) {
  const std::string& job = claim.job().name();
  spdlog::info("{}: {}", job, device ? "running on " + device->id() : "preparing");
  try {
    Assignment(context, claim, device, stop).run();
  } catch (const Error& error) {
    spdlog::log(error.code() == Code::kAborted ? spdlog::level::info : spdlog::level::warn,
                "{}: {}", job, error.what());
  }
}

}  // namespace hone::agent
