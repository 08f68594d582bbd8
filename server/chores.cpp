#include "server/chores.h"

#include <absl/cleanup/cleanup.h>
#include <spdlog/spdlog.h>

#include "common/base/error.h"
#include "common/base/stop.h"
#include "server/service/dispatcher.h"
#include "server/service/sweeper.h"

namespace hone::server {
namespace {

using namespace std::chrono_literals;

// A chore that keeps failing in one way is logged once, and an engine that is away once a minute.
void repeat(Seconds pause, const std::stop_token& stop, const std::function<void()>& chore) {
  std::string last_failure;
  Stopwatch since_logged;
  do {
    try {
      chore();
      last_failure.clear();
    } catch (const std::exception& exception) {
      const Error error = to_error(exception);
      const bool is_new = error.code() == Code::kUnavailable
                              ? last_failure.empty() || since_logged.seconds() > 60
                              : last_failure != error.what();
      last_failure = error.what();
      if (!is_new) continue;
      spdlog::error("{}", error.what());
      since_logged = {};
    }
  } while (sleep_for(pause, stop));
}

}  // namespace

Chores::Chores(ServerState& server, double keep_days, std::function<void(bool)> report_health)
    : server_(server), health_file_(server.location.folder) {
  threads_.emplace_back(std::bind_front(&Chores::share, this));
  threads_.emplace_back(std::bind_front(&Chores::watch_leases, this));
  threads_.emplace_back(
      [this, keep_days](const std::stop_token& stop) { keep_tidy(keep_days, stop); });
  threads_.emplace_back([this, report = std::move(report_health)](const std::stop_token& stop) {
    repeat(1s, stop, [&] {
      bool is_healthy = false;
      const absl::Cleanup in_any_case = [&] { report(is_healthy); };
      HealthFile::check(server_.location.folder);
      is_healthy = server_.is_in_touch();
    });
  });
}

// A server hears of a new member before that one's own server has told the store, so it looks
// twice.
void Chores::share(const std::stop_token& stop) {
  constexpr Seconds kLeastPause = 50ms;
  Bus::Subscription members(server_.bus, topic::kMembers);
  bool had_news = false;
  repeat(kLeastPause, stop, [&] {
    try {
      had_news =
          members.wait_for(had_news ? kLeastPause : server_.sharing_interval() - kLeastPause);
    } catch (const Error&) {
      // The server is stopping, and the last look follows.
      return;
    }
    server_.share();
  });
  repeat(0s, stop, [&] { server_.leave(); });
}

// A restart would mend a store of its own that is stuck, but no database that is away.
void Chores::watch_leases(const std::stop_token& stop) {
  Stopwatch since_look;
  repeat(100ms, stop, [&] {
    if (!server_.store.is_shared()) server_.store.read([](Tables&) {});
    health_file_.beat();
    if (Seconds(since_look.seconds()) >= server_.sharing_interval()) {
      since_look = {};
      end_faulty_leases(server_);
    }
    make_room(server_);
  });
}

void Chores::keep_tidy(double keep_days, const std::stop_token& stop) {
  const auto keep_jobs = keep_days > 0 ? std::optional<Seconds>(keep_days * 24h) : std::nullopt;
  const double interval = std::min(keep_jobs.value_or(1h), Seconds(1h)).count();
  std::optional<Stopwatch> since_thorough;
  repeat(250ms, stop, [&] {
    if (since_thorough && since_thorough->seconds() < interval) return sweep_released(server_);
    since_thorough.emplace();
    sweep_all(server_, std::chrono::system_clock::now(), keep_jobs);
  });
}

}  // namespace hone::server
