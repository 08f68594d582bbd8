#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>

#include "server/service/chat_exchanges.h"
#include "server/service/engines.h"
#include "server/service/fleet.h"
#include "server/service/job_change.h"
#include "server/service/scorers.h"
#include "server/service/tokens.h"
#include "server/service/topics.h"

namespace hone::server {

// What one commit did to a job.
struct JobNews {
  v1::Job::State previous_state;
  std::int64_t previous_step;
  const v1::Job& job;
  const std::vector<v1::Event>& events;
};

struct Options {
  Seconds lease{60};
  Seconds stall{600};
  // A job fails when this many of its interruptions have counted.
  int most_crashes = 5;
  std::int64_t most_bytes_a_user = INT64_MAX;
  int most_streams_a_user = INT32_MAX;
  // How long a model stays on a device that no chat and no other job needs.
  Seconds chat_idle{300};
  // How long a chat waits for a worker or a device.
  Seconds chat_wait{30};
  // Unset, it is in the data folder.
  std::optional<fs::path> secret_key_file;
  // Only this clock ends leases. It may count from any moment.
  std::function<Seconds()> clock = [] {
    return Seconds(std::chrono::steady_clock::now().time_since_epoch());
  };
  // The clock in which servers tell each other times.
  std::function<Seconds(Tables&)> store_clock = [](Tables& tables) {
    return tables.database.now();
  };
  // Told of each change that this server has committed. It must neither throw nor use the store.
  std::function<void(const JobNews&)> observer = [](const JobNews&) {};
};

// One server's hold on all the state of a service, and the one way to change a job. Safe to share
// between threads.
class ServerState {
 public:
  ServerState(Location where, Options given);

  // Finds a job and edits it in one transaction, so that what `find` checked still holds. The
  // result is on disk. If `find` gives nothing, so does this. Both may run again.
  std::optional<JobRecord> change(const std::function<std::optional<JobRecord>(Tables&)>& find,
                                  const std::function<void(JobChange&)>& edit);

  // Throws Code::kResourceExhausted unless the disk and the user's share have room for that much
  // more.
  void require_room(Tables& tables, const std::string& user, std::int64_t more) const;

  // Tells the other servers of a shared store what this one has heard, and learns the same of them.
  // To be called every `sharing_interval`, and before anything that needs a fresh view.
  void share();
  Seconds sharing_interval() const { return std::min(options.lease / 8, Seconds(1)); }
  // Whether it has shared so lately that a silence is the worker's, and not its own.
  bool is_in_touch() const;
  // Whether it has shared as lately as it should, so that a heartbeat needs no look at the store.
  bool has_fresh_view() const;
  // Whether its last tries to share have failed or hung for some seconds.
  bool is_unanswered() const;
  // Brings the fleet up to date with a job that a write has found.
  void hear_of_lease(Tables& tables, const JobRecord& record);
  // Shares for the last time.
  void leave();
  // Why it cannot serve jobs at present; empty if it can. Every user sees it.
  std::string obstacle();
  // Whether all its fellows can decrypt what it encrypts.
  bool shares_key();

  const Location location;
  const Options options;
  const SecretKey secret_key;

 private:
  Engines engines_;
  std::unique_ptr<Bus> bus_;

 public:
  Store& store = *engines_.store;
  Blobs& blobs = *engines_.blobs;
  Bus& bus = *bus_;
  Tokens tokens{store, bus};
  Fleet fleet{options.clock, options.lease};
  Scorers scorers{store, bus, options.lease};
  ChatExchanges chats{store, bus, options.lease};

 private:
  void announce(const JobRecord& before, const JobChange& change);
  void exchange(FleetNews news);

  const std::string id_ = random_id();
  std::mutex sharing_;
  bool has_learnt_all_ = false;
  std::atomic<Seconds> last_shared_ = options.clock();
  std::atomic<bool> has_failed_to_share_ = false;
};

}  // namespace hone::server
