#pragma once

#include <thread>

#include "common/base/health_file.h"
#include "server/service/server_state.h"

namespace hone::server {

// What a server does unasked, for as long as this lives. Each has a thread, so that one that waits
// holds up no other.
class Chores {
 public:
  // `report_health` is told each second whether the server is at work, and reaches its database.
  Chores(ServerState& server, double keep_days, std::function<void(bool)> report_health);

 private:
  void share(const std::stop_token& stop);
  void watch_leases(const std::stop_token& stop);
  void keep_tidy(double keep_days, const std::stop_token& stop);

  ServerState& server_;
  HealthFile health_file_;
  std::vector<std::jthread> threads_;
};

}  // namespace hone::server
