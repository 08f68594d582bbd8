#include "server/http/deadlines.h"

#include <sys/socket.h>

#include "common/base/stop.h"

namespace hone::server::http {
namespace {

Seconds steady_now() { return std::chrono::steady_clock::now().time_since_epoch(); }

}  // namespace

Deadlines::Deadlines(Seconds patience)
    : patience_(patience), watcher_([this](const std::stop_token& stop) { watch(stop); }) {}

void Deadlines::start(int socket) {
  const std::lock_guard lock(mutex_);
  ends_[socket] = steady_now() + patience_;
}

void Deadlines::credit(int socket, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto end = ends_.find(socket);
  if (end == ends_.end()) return;
  end->second = std::min(end->second + Seconds(static_cast<double>(bytes) / kLeastBytesASecond),
                         steady_now() + patience_);
}

void Deadlines::stop(int socket) {
  const std::lock_guard lock(mutex_);
  ends_.erase(socket);
}

void Deadlines::watch(const std::stop_token& stop) {
  while (sleep_for(Seconds(0.25), stop)) {
    const std::lock_guard lock(mutex_);
    std::erase_if(ends_, [now = steady_now()](const auto& entry) {
      if (entry.second < now) ::shutdown(entry.first, SHUT_RDWR);
      return entry.second < now;
    });
  }
}

}  // namespace hone::server::http
