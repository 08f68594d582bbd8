// Long work takes a stop token, and gives up by throwing an Error with Code::kCancelled.
#pragma once

#include <chrono>
#include <functional>
#include <stop_token>

namespace hone {

void throw_if_stopped(const std::stop_token& stop);

// Returns false, and at once, if a stop is requested.
bool sleep_for(std::chrono::duration<double> duration, const std::stop_token& stop);

// Stops when it is asked to, or when its parent does.
class ChildStop : public std::stop_source {
 public:
  explicit ChildStop(const std::stop_token& parent)
      : on_parent_(parent, [this] { request_stop(); }) {}

 private:
  std::stop_callback<std::function<void()>> on_parent_;
};

// A token that SIGINT or SIGTERM stops, unless the parent has had that one ignored; a second signal
// ends the process. Call it once, before any thread starts.
std::stop_token stop_on_signal();

}  // namespace hone
