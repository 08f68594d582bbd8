#pragma once

#include <set>
#include <thread>

#include "common/base/files.h"
#include "server/bus/bus.h"
#include "server/sql/postgres.h"

namespace hone::server {

// Also wakes the threads of all other servers of a database. NOTIFY holds one lock for the whole
// database through a commit, so topics go out after theirs, in batches, on a connection of their
// own.
class PostgresBus final : public Bus {
 public:
  explicit PostgresBus(std::string url);

  void publish(Topic topic) override;

 private:
  void run(const std::stop_token& stop);
  void send_pending(Postgres& database);
  void ring() const;

  std::string url_;
  std::mutex pending_mutex_;
  std::set<Topic> pending_;
  Descriptor bell_;
  std::jthread thread_;
};

}  // namespace hone::server
