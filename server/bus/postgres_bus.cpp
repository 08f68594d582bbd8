#include "server/bus/postgres_bus.h"

#include <absl/strings/str_split.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>

#include "common/base/stop.h"

namespace hone::server {

PostgresBus::PostgresBus(std::string url)
    : url_(std::move(url)),
      bell_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void PostgresBus::ring() const { ::eventfd_write(bell_.get(), 1); }

void PostgresBus::publish(Topic topic) {
  deliver(topic);
  const std::lock_guard lock(pending_mutex_);
  if (pending_.empty()) ring();
  pending_.insert(topic);
}

void PostgresBus::send_pending(Postgres& database) {
  // PostgreSQL takes 8,000.
  constexpr std::size_t kPayloadBytes = 7900;
  eventfd_t rings = 0;
  ::eventfd_read(bell_.get(), &rings);
  std::unique_lock lock(pending_mutex_);
  const std::set<Topic> topics = std::exchange(pending_, {});
  lock.unlock();
  std::string payload;
  for (const Topic topic : topics) {
    payload += std::to_string(topic) + " ";
    if (payload.size() > kPayloadBytes || topic == *topics.rbegin())
      database.run("SELECT pg_notify('hone', ?)", std::exchange(payload, ""));
  }
}

void PostgresBus::run(const std::stop_token& stop) {
  constexpr Seconds kBetweenBatches{0.005};
  constexpr Seconds kBetweenConnects{0.25};
  const std::stop_callback on_stop(stop, [this] { ring(); });
  do {
    try {
      Postgres database(url_, std::chrono::seconds(10));
      database.run_script("LISTEN hone");
      // For what was missed without a connection.
      deliver_all();
      for (;; sleep_for(kBetweenBatches, stop)) {
        send_pending(database);
        for (const std::string& payload : database.take_notifications()) {
          for (const auto word : absl::StrSplit(payload, ' ')) {
            if (Topic topic = 0; absl::SimpleAtoi(word, &topic)) deliver(topic);
          }
        }
        if (stop.stop_requested()) return;
        std::array watched = {pollfd{database.socket(), POLLIN, 0}, pollfd{bell_.get(), POLLIN, 0}};
        ::poll(watched.data(), watched.size(), -1);
      }
    } catch (const Error& error) {
      spdlog::debug("no notifications: {}", error.what());
    }
  } while (sleep_for(kBetweenConnects, stop));
}

}  // namespace hone::server
