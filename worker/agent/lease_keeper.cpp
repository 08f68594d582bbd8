#include "worker/agent/lease_keeper.h"

#include "common/stop.h"

namespace hone::agent {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMostUnsent = 100'000;
constexpr int kMostInARequest = 1000;
// Each report is a synced commit on the server, so fast steps are sent together.
constexpr auto kPauseBetweenReports = 25ms;

}  // namespace

// A heartbeat is also how a cancellation arrives, so there is one every second at least.
LeaseKeeper::LeaseKeeper(const Context& context, const v1::ClaimJobResponse& claim,
                         std::stop_source work)
    : context_(context),
      lease_(claim.lease()),
      heartbeat_(std::min(claim.lease_seconds() / 4, 1.0)),
      work_(std::move(work)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void LeaseKeeper::post(v1::Event event, const std::stop_token& stop) {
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

std::optional<Error> LeaseKeeper::failure() {
  const std::lock_guard lock(mutex_);
  return failure_;
}

v1::ReportProgressRequest LeaseKeeper::next_request(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, stop, heartbeat_, [&] { return has_news(); });
  v1::ReportProgressRequest request;
  *request.mutable_lease() = lease_;
  request.set_first_index(sent_count_);
  if (step_) request.set_step(*step_);
  for (const v1::Event& event : unsent_) {
    if (request.events_size() == kMostInARequest) break;
    *request.add_events() = event;
  }
  return request;
}

void LeaseKeeper::run(const std::stop_token& stop) {
  try {
    do {
      const v1::ReportProgressRequest request = next_request(stop);
      context_.connection.call(*context_.stub, &v1::WorkerService::Stub::ReportProgress, request,
                               stop);
      const std::lock_guard lock(mutex_);
      unsent_.erase(unsent_.begin(), unsent_.begin() + request.events_size());
      sent_count_ += request.events_size();
      if (request.has_step()) sent_step_ = request.step();
      changed_.notify_all();
    } while (sleep_for(kPauseBetweenReports, stop));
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
