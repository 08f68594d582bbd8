#pragma once

#include <map>
#include <set>

#include "server/base/rank_assignment.h"
#include "server/store/job_table.h"

namespace hone::server {

// When a rank of a lease was last heard from, and last got on.
struct Heartbeat {
  Seconds heard = Seconds::min();
  Seconds progressed = Seconds::min();
  // Negative before its first.
  std::int64_t step = -1;
};

// What servers tell each other of their workers, in the times of one clock.
struct FleetNews {
  struct Sighting {
    Seconds seen;
    // Unset for one that has left.
    std::optional<v1::Worker> worker;
  };

  std::map<std::string, Sighting> workers;
  // By lease and rank.
  std::map<std::pair<std::string, int>, Heartbeat> heartbeats;

  // For a clock that is ahead by that much.
  void shift(Seconds ahead);
};

// A free device that waits for the other ranks of a job's next attempt.
struct Offer {
  RankAssignment assigned;
  JobId job;
  // Of the job when it was made. It counts for no later one.
  int attempt;
  std::string pool;
  Seconds time;
};

// Workers, their offers and the servers that they call.
class FleetTable {
 public:
  explicit FleetTable(Database& database) : database_(database) {}

  std::set<std::string> drained();
  bool is_drained(const std::string& worker);
  void set_drained(const std::string& worker, bool is_drained);
  // Sorted.
  std::vector<std::string> gpu_workers();
  void set_gpu_workers(const std::vector<std::string>& names);

  // The job that the claim has offered a device to. In a write, this locks the claim.
  std::optional<JobId> offered_to(const std::string& claim_id);
  // Returns all that wait as it does and are not older than `since`, worker by worker.
  std::vector<RankAssignment> offer(const Offer& offer, Seconds since);
  void withdraw(const std::string& claim_id);
  void withdraw_all(const std::string& worker);
  void drop_offers_before(Seconds time);

  // The rest are only in a shared store.
  //
  // Keeps the later of each, and forgets what is from before `oldest`.
  void tell(const FleetNews& news, Seconds oldest);
  FleetNews news_since(Seconds time);
  FleetNews news_of_lease(const std::string& lease_id);

  // `key_mark` tells servers with different secret keys apart.
  void put_server(const std::string& id, Seconds seen, const std::string& key_mark);
  void remove_server(const std::string& id);
  bool has_other_key(const std::string& key_mark, Seconds since);

 private:
  Database& database_;
};

}  // namespace hone::server
