#include "server/store/fleet_table.h"

namespace hone::server {
namespace {

constexpr const char* kSelectHeartbeats =
    "SELECT lease_id, rank, heard_time, progress_time, step FROM heartbeats";

FleetNews read_heartbeats(Rows rows) {
  FleetNews news;
  while (rows.next()) {
    news.heartbeats[{rows.bytes(0), static_cast<int>(rows.integer(1))}] = {
        from_micros(rows.integer(2)), from_micros(rows.integer(3)), rows.integer(4)};
  }
  return news;
}

}  // namespace

void FleetNews::shift(Seconds ahead) {
  for (auto& [name, sighting] : workers) sighting.seen += ahead;
  for (auto& [rank, heartbeat] : heartbeats) {
    heartbeat.heard += ahead;
    heartbeat.progressed += ahead;
  }
}

std::set<std::string> FleetTable::drained() {
  const auto names = database_.query("SELECT name FROM drained_workers").all_text();
  return {names.begin(), names.end()};
}

bool FleetTable::is_drained(const std::string& worker) {
  return database_.integer("SELECT 1 FROM drained_workers WHERE name = ?", worker).has_value();
}

void FleetTable::set_drained(const std::string& worker, bool is_drained) {
  database_.run(is_drained ? "INSERT INTO drained_workers VALUES (?) ON CONFLICT DO NOTHING"
                           : "DELETE FROM drained_workers WHERE name = ?",
                worker);
}

std::vector<std::string> FleetTable::gpu_workers() {
  return database_.query("SELECT name FROM gpu_workers ORDER BY name").all_text();
}

void FleetTable::set_gpu_workers(const std::vector<std::string>& names) {
  database_.lock("GPU workers");
  const std::vector<std::string> before = gpu_workers();
  for (const std::string& name : before) {
    if (!std::ranges::binary_search(names, name))
      database_.run("DELETE FROM gpu_workers WHERE name = ?", name);
  }
  for (const std::string& name : names) {
    if (!std::ranges::binary_search(before, name))
      database_.run("INSERT INTO gpu_workers VALUES (?)", name);
  }
}

std::optional<JobId> FleetTable::offered_to(const std::string& claim_id) {
  database_.lock("claim " + claim_id);
  return database_.integer("SELECT job FROM offers WHERE claim_id = ?", claim_id);
}

std::vector<RankAssignment> FleetTable::offer(const Offer& offer, Seconds since) {
  withdraw(offer.assigned.claim_id());
  database_.run("INSERT INTO offers VALUES (?, ?, ?, ?, ?, ?, ?)", offer.assigned.claim_id(),
                offer.job, offer.attempt, offer.pool, offer.assigned.worker(),
                to_micros(offer.time), offer.assigned);
  auto assignments =
      database_
          .query(
              "SELECT assignment FROM offers WHERE job = ? AND attempt = ? AND pool = ? AND time "
              ">= ? "
              "AND worker NOT IN (SELECT name FROM drained_workers) ORDER BY claim_id",
              offer.job, offer.attempt, offer.pool, to_micros(since))
          .all<RankAssignment>();
  std::ranges::stable_sort(assignments, {}, [](const RankAssignment& one) {
    return std::pair(one.worker(), one.device());
  });
  return assignments;
}

void FleetTable::withdraw(const std::string& claim_id) {
  database_.run("DELETE FROM offers WHERE claim_id = ?", claim_id);
}

void FleetTable::withdraw_all(const std::string& worker) {
  database_.run("DELETE FROM offers WHERE worker = ?", worker);
}

void FleetTable::drop_offers_before(Seconds time) {
  database_.run("DELETE FROM offers WHERE time < ?", to_micros(time));
}

void FleetTable::tell(const FleetNews& news, Seconds oldest) {
  database_.lock("fleet");
  for (const auto& [name, sighting] : news.workers) {
    database_.run(
        "INSERT INTO workers VALUES (?, ?, ?) ON CONFLICT (name) DO UPDATE "
        "SET (seen_time, worker) = (excluded.seen_time, excluded.worker) "
        "WHERE workers.seen_time <= excluded.seen_time",
        name, to_micros(sighting.seen), sighting.worker);
  }
  for (const auto& [rank, heartbeat] : news.heartbeats) {
    database_.run(
        "INSERT INTO heartbeats AS old VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT (lease_id, rank) "
        "DO UPDATE SET (heard_time, progress_time, step) = "
        "(greatest(old.heard_time, ?3), greatest(old.progress_time, ?4), greatest(old.step, ?5))",
        rank.first, rank.second, to_micros(heartbeat.heard),
        to_micros(std::max(heartbeat.progressed, Seconds(0))), heartbeat.step);
  }
  database_.run("DELETE FROM workers WHERE seen_time < ?", to_micros(oldest));
  database_.run("DELETE FROM heartbeats WHERE heard_time < ?", to_micros(oldest));
  database_.run("DELETE FROM servers WHERE seen_time < ?", to_micros(oldest));
}

FleetNews FleetTable::news_since(Seconds time) {
  FleetNews news = read_heartbeats(
      database_.query(std::string(kSelectHeartbeats) + " WHERE heard_time >= ?", to_micros(time)));
  Rows rows = database_.query(
      "SELECT name, seen_time, worker, worker IS NULL FROM workers WHERE seen_time >= ?",
      to_micros(time));
  while (rows.next()) {
    news.workers[rows.bytes(0)] = {from_micros(rows.integer(1)), rows.integer(3) == 1
                                                                     ? std::nullopt
                                                                     : rows.message<v1::Worker>(2)};
  }
  return news;
}

FleetNews FleetTable::news_of_lease(const std::string& lease_id) {
  return read_heartbeats(
      database_.query(std::string(kSelectHeartbeats) + " WHERE lease_id = ?", lease_id));
}

void FleetTable::put_server(const std::string& id, Seconds seen, const std::string& key_mark) {
  database_.run(
      "INSERT INTO servers VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET seen_time = ?2", id,
      to_micros(seen), key_mark);
}

void FleetTable::remove_server(const std::string& id) {
  database_.run("DELETE FROM servers WHERE id = ?", id);
}

bool FleetTable::has_other_key(const std::string& key_mark, Seconds since) {
  return database_
      .integer("SELECT 1 FROM servers WHERE key_mark != ? AND seen_time >= ?", key_mark,
               to_micros(since))
      .has_value();
}

}  // namespace hone::server
