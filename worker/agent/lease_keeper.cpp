#include "worker/agent/lease_keeper.h"

#include <spdlog/spdlog.h>

#include "common/base/limits.h"
#include "common/base/stop.h"
#include "common/base/text.h"

namespace hone::agent {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMostUnsent = 100'000;
constexpr int kMostInARequest = 1000;

}  // namespace

void outwait_full_disk(const std::function<void()>& call, const std::stop_token& stop) {
  for (bool warned = false;; sleep_for(250ms, stop)) {
    try {
      return call();
    } catch (const Error& error) {
      if (error.code() != Code::kResourceExhausted) throw;
      if (!std::exchange(warned, true)) spdlog::warn("still trying: {}", error.what());
    }
  }
}

// A heartbeat is also how a cancellation arrives, so there is one every second at least.
LeaseKeeper::LeaseKeeper(const Context& context, const v1::ClaimJobResponse& claim,
                         std::stop_source work, OnStopping on_stopping)
    : connection_(context.connection.with_failover_after(
          rpc::Connection::Seconds(claim.lease_seconds() / 3))),
      lease_(claim.lease()),
      heartbeat_(std::min(claim.lease_seconds() / 4, 1.0)),
      work_(std::move(work)),
      on_stopping_(std::move(on_stopping)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void LeaseKeeper::post(v1::Event event, const std::stop_token& stop) {
  // gRPC would refuse a far larger one with the code of a full disk, which is waited out.
  if (event.ByteSizeLong() > limits::kBatchBytes) {
    refuse("an answer or another entry of the log is larger than {}",
           format_bytes(limits::kBatchBytes));
  }
  std::unique_lock lock(mutex_);
  changed_.wait(lock, stop, [&] { return unsent_.size() < kMostUnsent; });
  throw_if_stopped(stop);
  unsent_.push_back(std::move(event));
  changed_.notify_all();
}

void LeaseKeeper::flush(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, stop, [&] { return !has_news(); });
  throw_if_stopped(stop);
}

void LeaseKeeper::set_step(std::int64_t step) {
  const std::lock_guard lock(mutex_);
  step_ = step;
  changed_.notify_all();
}

void LeaseKeeper::set_meeting_place(const std::string& place) {
  const std::lock_guard lock(mutex_);
  unsent_place_ = place;
  changed_.notify_all();
}

std::string LeaseKeeper::meeting_place(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, stop, [&] { return !meeting_place_.empty(); });
  throw_if_stopped(stop);
  return meeting_place_;
}

void LeaseKeeper::set_waiting_for_child(bool waiting) {
  const std::lock_guard lock(mutex_);
  waiting_for_child_ = waiting;
}

void LeaseKeeper::note_sign_of_life() {
  const std::lock_guard lock(mutex_);
  child_lives_ = true;
}

double LeaseKeeper::seconds_without_answer() {
  const std::lock_guard lock(mutex_);
  return since_answer_.seconds();
}

std::optional<Error> LeaseKeeper::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

v1::ReportProgressRequest LeaseKeeper::next_request(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  const bool awaits_place = lease_.rank() > 0 && meeting_place_.empty();
  changed_.wait_for(lock, stop, awaits_place ? heartbeat_ / 4 : heartbeat_,
                    [&] { return has_news(); });
  v1::ReportProgressRequest request;
  *request.mutable_lease() = lease_;
  request.set_first_index(sent_count_);
  if (step_) request.set_step(*step_);
  request.set_meeting_place(unsent_place_);
  request.set_idle(!std::exchange(child_lives_, false) && waiting_for_child_ && !has_news());
  for (std::size_t bytes = 0; const v1::Event& event : unsent_) {
    if (request.events_size() == kMostInARequest || bytes >= limits::kBatchBytes) break;
    bytes += event.ByteSizeLong();
    *request.add_events() = event;
  }
  return request;
}

void LeaseKeeper::send(const v1::ReportProgressRequest& request, const std::stop_token& stop) {
  const auto response = connection_.call(&Stub::ReportProgress, request, stop);
  if (response.stopping() != v1::Interruption::CAUSE_UNSPECIFIED) on_stopping_(response.stopping());
  const std::lock_guard lock(mutex_);
  unsent_.erase(unsent_.begin(), unsent_.begin() + request.events_size());
  sent_count_ += request.events_size();
  if (request.has_step()) sent_step_ = request.step();
  meeting_place_ = response.meeting_place();
  if (!meeting_place_.empty()) unsent_place_.clear();
  since_answer_ = {};
  changed_.notify_all();
}

void LeaseKeeper::run(const std::stop_token& stop) {
  try {
    do {
      outwait_full_disk([&] { send(next_request(stop), stop); }, stop);
    } while (sleep_for(rpc::kPauseBetweenReports, stop));
  } catch (const std::exception& exception) {
    if (stop.stop_requested()) return;
    {
      const std::lock_guard lock(mutex_);
      failure_ = to_error(exception);
    }
    work_.request_stop();
  }
}

}  // namespace hone::agent
