#pragma once

#include <functional>
#include <mutex>
#include <optional>

#include "server/bus/notifier.h"
#include "server/service/chat_exchanges.h"
#include "server/service/fleet.h"
#include "server/service/job_change.h"
#include "server/service/scorers.h"
#include "server/service/tokens.h"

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
  // Told of each change once it is committed, in order. It must neither throw nor use the store.
  std::function<void(const JobNews&)> observer = [](const JobNews&) {};
};

// All the state of one data folder, and the one way to change a job. Safe to share between threads.
class ServerState {
 public:
  // A job's id is the topic of its changes, and this the topic of a job starting to wait.
  static constexpr Notifier::Topic kWaitingJobs = 0;

  ServerState(const fs::path& folder, Options given);

  // Finds a job and edits it in one transaction, so that what `find` checked still holds. The
  // result is on disk. If `find` gives nothing, so does this.
  std::optional<JobRecord> change(const std::function<std::optional<JobRecord>(Tables&)>& find,
                                  const std::function<void(JobChange&)>& edit);

  // Throws Code::kResourceExhausted unless the disk and the user's share have room for that much
  // more.
  void require_room(Tables& tables, const std::string& user, std::int64_t more) const;

  const Options options;
  BlobStore blobs;
  const SecretKey secret_key;
  Store store;
  Tokens tokens{store};
  Fleet fleet;
  Notifier notifier;
  Scorers scorers{options.clock, notifier};
  ChatExchanges chats{options.clock, notifier};

 private:
  void announce(const JobRecord& before, const JobChange& change);
};

}  // namespace hone::server
