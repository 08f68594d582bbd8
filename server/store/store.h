#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "server/store/blob_references.h"
#include "server/store/chat_table.h"
#include "server/store/file_table.h"
#include "server/store/fleet_table.h"
#include "server/store/job_line.h"
#include "server/store/job_table.h"
#include "server/store/object_table.h"
#include "server/store/scorer_table.h"
#include "server/store/settings_table.h"
#include "server/store/user_table.h"

namespace hone::server {

// docs/formats.md describes it. Both engines have the same number.
inline constexpr std::int64_t kFormatVersion = 3;

// All the tables, on one connection.
struct Tables {
  Database& database;
  DamagedJobs& damaged;
  SettingsTable settings{database};
  JobTable jobs{database, damaged};
  JobLine line{database, jobs};
  FileTable files{database};
  BlobReferences references{database};
  ObjectTable objects{database};
  UserTable users{database};
  FleetTable fleet{database};
  ScorerTable scorers{database};
  ChatTable chats{database};
};

// The database, for many threads. A body may run on another thread, and may not call the store.
// That of a write may run again, so it leaves nothing outside the tables that a second run does not
// replace.
//
// Writes of a shared store run side by side. A job that one finds is locked until its commit, and
// the tables' headers name the other locks.
class Store {
 public:
  using Body = std::function<void(Tables&)>;

  virtual ~Store() = default;

  // `body` sees what is on disk at one moment.
  template <class Reader>
  auto read(const Reader& body) {
    if constexpr (std::is_void_v<std::invoke_result_t<Reader, Tables&>>) {
      run_read(body);
    } else {
      std::optional<std::invoke_result_t<Reader, Tables&>> result;
      run_read([&](Tables& tables) { result.emplace(body(tables)); });
      return *std::move(result);
    }
  }

  // All that `body` did is on disk when this returns, and `committed` has run. If this throws, none
  // of it is; but after Code::kUnavailable it may be all.
  void write(const Body& body, const std::function<void()>& committed = [] {}) {
    run_write(body, committed);
  }

  // A write of what only matters while the servers run: the fleet, scorers and chats. It does not
  // wait for the disk, and a crash may undo it.
  virtual void note(const Body& body) = 0;

  // Whether other servers may be using it.
  virtual bool is_shared() const = 0;

  // While the result lives, in whatever process, no blob is deleted. A sweeper asks the second.
  virtual std::shared_ptr<void> keep_blobs() = 0;
  virtual bool keeps_blobs(Tables& tables) = 0;

  // Why it takes no commit at present; empty if it does.
  std::string obstacle() {
    const std::lock_guard lock(obstacle_mutex_);
    return obstacle_;
  }

  DamagedJobs damaged;

 protected:
  virtual void run_read(const Body& body) = 0;
  virtual void run_write(const Body& body, const std::function<void()>& committed) = 0;

  void set_obstacle(const std::string& obstacle) {
    const std::lock_guard lock(obstacle_mutex_);
    obstacle_ = obstacle;
  }

 private:
  std::mutex obstacle_mutex_;
  std::string obstacle_;
};

}  // namespace hone::server
