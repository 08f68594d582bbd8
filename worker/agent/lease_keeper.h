#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "common/base/stopwatch.h"
#include "worker/agent/context.h"

namespace hone::agent {

// Keeps a lease alive from a thread of its own, and sends events in order, each once. While the
// server is away or its disk is full they wait here, up to a bound. Safe to share between threads.
class LeaseKeeper {
 public:
  using OnStopping = std::function<void(v1::Interruption::Cause)>;

  // Requests a stop of `work` if the lease is lost. `on_stopping` is called, perhaps often, once
  // the server wants the device back.
  LeaseKeeper(const Context& context, const v1::ClaimJobResponse& claim, std::stop_source work,
              OnStopping on_stopping);

  // These two wait, and throw Code::kCancelled once `stop` is requested.
  void post(v1::Event event, const std::stop_token& stop);
  // Returns once the server has all that was posted.
  void flush(const std::stop_token& stop);
  void set_step(std::int64_t step);

  // Rank 0 sets it, and the others wait for it.
  void set_meeting_place(const std::string& place);
  std::string meeting_place(const std::stop_token& stop);

  // The worker's own downloads and uploads have their time limits, so the job counts as getting on
  // unless it waits for a child that says nothing.
  void set_waiting_for_child(bool waiting);
  void note_sign_of_life();

  double seconds_without_answer();
  // Why no more can be sent, if that is so. Code::kAborted means that the lease has ended.
  std::optional<Error> failure();

 private:
  void run(const std::stop_token& stop);
  v1::ReportProgressRequest next_request(const std::stop_token& stop);
  void send(const v1::ReportProgressRequest& request, const std::stop_token& stop);
  bool has_news() const {
    return !unsent_.empty() || step_ != sent_step_ || !unsent_place_.empty();
  }

  rpc::Connection connection_;
  v1::Lease lease_;
  std::chrono::duration<double> heartbeat_;
  std::stop_source work_;
  OnStopping on_stopping_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<v1::Event> unsent_;
  std::int64_t sent_count_ = 0;
  std::optional<std::int64_t> step_;
  std::optional<std::int64_t> sent_step_;
  std::string unsent_place_;
  std::string meeting_place_;
  bool waiting_for_child_ = false;
  bool child_lives_ = false;
  Stopwatch since_answer_;
  std::optional<Error> failure_;
  std::jthread thread_;
};

// Makes a call again while the server's disk is full, which loses nothing once there is room.
void outwait_full_disk(const std::function<void()>& call, const std::stop_token& stop);

}  // namespace hone::agent
