#include "worker/agent/claim_loop.h"

#include <absl/cleanup/cleanup.h>
#include <spdlog/spdlog.h>

#include <atomic>
#include <deque>
#include <future>

#include "common/base/hash.h"
#include "common/base/health_file.h"
#include "common/base/nvml.h"
#include "common/base/stop.h"
#include "common/base/stopwatch.h"
#include "worker/agent/assignment.h"

namespace hone::agent {
namespace {

using namespace std::chrono_literals;

std::optional<Nvml> open_nvml(const v1::Worker& worker) try {
  const auto is_gpu = [](const v1::Device& device) { return !device.uuid().empty(); };
  return std::ranges::any_of(worker.devices(), is_gpu) ? std::optional(Nvml()) : std::nullopt;
} catch (const Error& error) {
  spdlog::warn("the GPUs' figures are not reported: {}", error.what());
  return std::nullopt;
}

void require_writable(const fs::path& folder) {
  const TemporaryFolder probe(folder);
  File::for_writing(probe.path() / "probe").write(0, "probe");
}

class ClaimLoop {
 public:
  ClaimLoop(const Context& context, const std::stop_token& stop)
      : context_(context),
        end_(stop),
        health_file_(context.work_dir),
        nvml_(open_nvml(context.identity)) {}

  void run(std::optional<double> idle_seconds) {
    std::deque<Slot> slots;
    std::vector<std::future<void>> loops;
    loops.push_back(std::async(std::launch::async, &ClaimLoop::run_slot, this, nullptr));
    for (const ProvenDevice& device : context_.devices) {
      loops.push_back(std::async(std::launch::async, &ClaimLoop::run_slot, this,
                                 &slots.emplace_back(device, context_.idle_seconds)));
    }
    Stopwatch since_work;
    for (const std::future<void>& loop : loops) {
      while (loop.wait_for(100ms) == std::future_status::timeout) {
        for (Slot& slot : slots) slot.idle_trainer.dismiss_if_idle();
        health_file_.beat();
        if (has_worked_.exchange(false) || busy_slots_ > 0) since_work = {};
        if (idle_seconds && since_work.seconds() > *idle_seconds && end_.request_stop()) {
          spdlog::info("leaving after {:g} s without a job", *idle_seconds);
        }
        if (!end_.stop_requested() &&
            (!since_announced_ || since_announced_->seconds() > interval_))
          announce(false);
      }
    }
    if (!refusal_) announce(true);
    if (refusal_) throw Error(*refusal_);
  }

 private:
  void announce(bool leaving) try {
    since_announced_.emplace();
    v1::AnnounceWorkerRequest request;
    request.set_leaving(leaving);
    v1::Worker& worker = *request.mutable_worker() = context_.identity;
    for (const v1::Device& device : worker.devices()) {
      if (nvml_ && !device.uuid().empty()) *worker.add_gpus() = nvml_->read(device);
    }
    const fs::space_info disk = fs::space(context_.work_dir);
    worker.set_disk_free_bytes(disk.available);
    worker.set_disk_size_bytes(disk.capacity);
    const auto response = context_.connection.with_patience(0s).call(
        &Stub::AnnounceWorker, request, leaving ? std::stop_token() : end_.get_token());
    interval_ = std::min(response.lease_seconds() / 3, 5.0);
  } catch (const std::exception& exception) {
    const Error error = to_error(exception);
    spdlog::debug("cannot announce this worker: {}", error.what());
    if (error.code() != Code::kUnauthenticated && error.code() != Code::kPermissionDenied) return;
    refusal_ = error;
    end_.request_stop();
  }

  // Takes one job after another for a slot or, without one, to prepare.
  void run_slot(Slot* slot) {
    const std::stop_token stop = end_.get_token();
    v1::ClaimJobRequest request;
    *request.mutable_worker() = context_.identity;
    if (slot) *request.mutable_device() = slot->device;
    request.set_request_id(random_id());
    // A slot that fails at once would otherwise use up one job's attempts after another's.
    for (std::chrono::seconds rest{0}; sleep_for(rest, stop);) {
      const std::chrono::seconds longer_rest = std::clamp(2 * rest, 1s, 60s);
      try {
        require_writable(context_.work_dir / "jobs");
        const auto claim = context_.connection.call(&Stub::ClaimJob, request, stop);
        rest = 0s;
        if (!claim.has_job()) continue;
        request.set_request_id(random_id());
        ++busy_slots_;
        const absl::Cleanup free_slot = [&] {
          has_worked_ = true;
          --busy_slots_;
        };
        if (!carry_out(context_, claim, slot, stop)) rest = longer_rest;
      } catch (const std::exception& error) {
        if (!stop.stop_requested()) spdlog::error("cannot take a job: {}", error.what());
        rest = std::min(longer_rest, 5s);
      }
    }
  }

  const Context& context_;
  ChildStop end_;
  HealthFile health_file_;
  std::optional<Nvml> nvml_;
  std::atomic<int> busy_slots_ = 0;
  std::atomic<bool> has_worked_ = false;
  std::optional<Stopwatch> since_announced_;
  double interval_ = 1;
  std::optional<Error> refusal_;
};

}  // namespace

void run_claim_loop(const Context& context, std::optional<double> idle_seconds,
                    const std::stop_token& stop) {
  ClaimLoop(context, stop).run(idle_seconds);
}

}  // namespace hone::agent
