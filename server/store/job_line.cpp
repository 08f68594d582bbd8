#include "server/store/job_line.h"

#include <fmt/format.h>

#include "server/base/placement.h"
#include "server/store/user_table.h"

namespace hone::server {
namespace {

constexpr const char* kPlaceColumns = "id, needs, owner, priority, shared_priority, ranks";
constexpr const char* kOwnOrder = " AND needs = ? AND owner = ? ORDER BY priority DESC, id LIMIT ?";

}  // namespace

// SQLite uses a partial index only for a query that repeats its condition.
std::string JobLine::in_line(v1::Job::State state) const {
  return fmt::format("{} WHERE lease_id IS NULL AND state < 3 AND state = {}",
                     database_.indexed_by("jobs_in_line"), +state);
}

std::vector<Place> JobLine::all_places(Rows rows, v1::Job::State state) {
  std::vector<Place> places;
  while (rows.next()) {
    places.push_back({rows.integer(0), rows.bytes(1), rows.bytes(2), rows.integer(3),
                      rows.integer(4), state == v1::Job::QUEUED ? rows.integer(5) : 1});
  }
  return places;
}

const v1::Job* JobLine::example_of(const Place& place) {
  if (const auto known = examples_.find(place.needs); known != examples_.end())
    return &known->second;
  std::optional<JobRecord> record =
      jobs_.find_where(" WHERE id = ? AND needs = ?", place.id, place.needs);
  if (!record || record->damaged()) return nullptr;
  return &(examples_[place.needs] = without_bulk(std::move(*record->mutable_job())));
}

// It leaps through the index from one head to the next, and past all the owners of a need that is
// known to be turned down. A space comes before every letter of a name, and a tilde after.
std::vector<Place> JobLine::heads(v1::Job::State state, std::int64_t min_priority,
                                  const Accept& accept) {
  std::map<std::string, bool> verdicts;
  std::string turned_down = "\n";
  for (const std::string& needs : crowded_[state]) {
    verdicts[needs] = accept(examples_.at(needs));
    if (!verdicts[needs]) turned_down += needs + "\n";
  }
  std::vector<Place> places = all_places(
      database_.query(
          fmt::format("WITH RECURSIVE heads (job, need, who, own, shared, devices) AS ("
                      "  SELECT {0} FROM jobs WHERE id = (SELECT id FROM jobs{1} {2}) UNION ALL "
                      "  SELECT {0} FROM heads CROSS JOIN jobs WHERE id = (SELECT id FROM jobs{1} "
                      "    AND (needs, owner) >= (need, CASE instr(?, '\n' || need || '\n') "
                      "                                 WHEN 0 THEN who || ' ' ELSE '~' END) {2})) "
                      "SELECT * FROM heads",
                      kPlaceColumns, in_line(state),
                      "ORDER BY needs, owner, priority DESC, id LIMIT 1"),
          turned_down),
      state);
  constexpr std::size_t kSpareExamples = 256;
  if (examples_.size() > 2 * places.size() + kSpareExamples) {
    examples_.clear();
    crowded_.clear();
  }
  std::set<std::string> crowded;
  const std::string* last_needs = nullptr;
  std::vector<Place> accepted;
  for (const Place& place : places) {
    const v1::Job* example = example_of(place);
    if (!example) continue;
    if ((last_needs && *last_needs == place.needs) || crowded_[state].contains(place.needs))
      crowded.insert(place.needs);
    last_needs = &place.needs;
    if (place.priority < min_priority) continue;
    if (!verdicts.contains(place.needs)) verdicts[place.needs] = accept(*example);
    if (verdicts[place.needs]) accepted.push_back(place);
  }
  crowded_[state] = std::move(crowded);
  return accepted;
}

JobLine::Standings JobLine::standings(v1::Job::State state, const std::set<std::string>& owners) {
  Standings all;
  if (owners.empty()) return all;
  const bool is_for_devices = state == v1::Job::QUEUED;
  bool needs_counts = owners.size() > 1;
  Rows users = database_.query(
      "SELECT name, max_devices, last_attempt, last_preparation FROM users "
      "WHERE name BETWEEN ? AND ?",
      *owners.begin(), *owners.rbegin());
  while (users.next()) {
    Standing& standing = all[users.bytes(0)];
    if (is_for_devices) standing.cap = users.optional_integer(1);
    standing.last_turn = users.integer(is_for_devices ? 2 : 3);
    needs_counts |= standing.cap.has_value();
  }
  if (!needs_counts) return all;
  Rows held = database_.query(
      fmt::format(
          "SELECT owner, CAST(sum({}) AS BIGINT) FROM jobs{} WHERE lease_id IS NOT NULL AND "
          "state = {} AND owner BETWEEN ? AND ? GROUP BY owner",
          is_for_devices ? "ranks" : "1", database_.indexed_by("jobs_at_work"),
          +(is_for_devices ? v1::Job::RUNNING : v1::Job::PREPARING)),
      *owners.begin(), *owners.rbegin());
  while (held.next()) all[held.bytes(0)].held = held.integer(1);
  return all;
}

JobLine::Standings JobLine::standings(v1::Job::State state, const std::vector<Place>& places) {
  std::set<std::string> owners;
  for (const Place& place : places) owners.insert(place.owner);
  return standings(state, owners);
}

Standing JobLine::standing_of(const std::string& owner) {
  return standings(v1::Job::QUEUED, std::set{owner})[owner];
}

std::vector<v1::Job> JobLine::first(v1::Job::State state, std::int64_t min_priority, int limit,
                                    const Accept& accept) {
  std::vector<Place> places = heads(state, min_priority, accept);
  if (limit > 1) {
    const std::string sql =
        fmt::format("SELECT {} FROM jobs{}{}", kPlaceColumns, in_line(state), kOwnOrder);
    for (const Place& head : std::exchange(places, {})) {
      for (Place& place : all_places(database_.query(sql, head.needs, head.owner, limit), state)) {
        if (place.priority >= min_priority) places.push_back(std::move(place));
      }
    }
  }
  std::vector<v1::Job> jobs;
  for (const Place& place : in_turns(places, standings(state, places), limit)) {
    v1::Job& job = jobs.emplace_back(examples_.at(place.needs));
    job.set_name(job_name(place.id));
    job.set_owner(place.owner);
    job.mutable_spec()->set_priority(place.priority);
    job.set_max_priority(place.shared_priority);
  }
  return jobs;
}

std::optional<JobRecord> JobLine::take_next(v1::Job::State state, const Accept& accept) {
  std::vector<Place> places = heads(state, INT64_MIN, accept);
  Standings known = standings(state, places);
  for (std::vector<Place> line; !(line = in_turns(places, known, 1)).empty();) {
    const Place& head = line.front();
    std::erase_if(places, [&](const Place& place) { return place.id == head.id; });
    // The devices for a job of several ranks must all come to the same one.
    std::optional<JobRecord> record =
        jobs_.find_where(in_line(state) + kOwnOrder + database_.for_update(head.devices == 1),
                         head.needs, head.owner, 1);
    if (!record || record->damaged()) continue;
    Standing& standing = known[head.owner];
    if (standing.cap) {
      lock_user(database_, head.owner);
      standing = standing_of(head.owner);
    }
    if (standing.held + head.devices <= standing.cap.value_or(INT64_MAX)) return record;
  }
  return std::nullopt;
}

std::int64_t JobLine::count_ahead_of(const v1::Job& job) {
  struct Counts {
    std::int64_t higher;
    std::int64_t equal;
    std::int64_t older;
  };
  std::map<std::string, Counts> others;
  std::set<std::string> owners = {job.owner()};
  Rows rows = database_.query(
      "SELECT owner, count(*) FILTER (WHERE shared_priority > ?2), "
      "  count(*) FILTER (WHERE shared_priority = ?2), "
      "  count(*) FILTER (WHERE shared_priority = ?2 AND id < ?4), "
      "  count(*) FILTER (WHERE priority > ?3 OR (priority = ?3 AND id < ?4)) "
      "FROM jobs" +
          in_line(job.state()) + " AND needs = ?1 GROUP BY owner",
      needs_of(job), shared_priority(job), job.spec().priority(), job_id(job.name()));
  std::int64_t own_ahead = 0;
  while (rows.next()) {
    const std::string& owner = *owners.insert(rows.bytes(0)).first;
    if (owner != job.owner()) {
      others[owner] = {rows.integer(1), rows.integer(2), rows.integer(3)};
      continue;
    }
    own_ahead = rows.integer(4);
  }
  Standings known = standings(job.state(), owners);
  const Standing own = known[job.owner()];
  const std::int64_t devices = job.state() == v1::Job::QUEUED ? job.spec().num_processes() : 1;
  std::int64_t ahead = own_ahead;
  for (const auto& [owner, counts] : others) {
    const Standing& theirs = known[owner];
    const bool wins_tie =
        std::pair(theirs.last_turn, counts.older == 0) < std::pair(own.last_turn, true);
    const std::int64_t turns = own_ahead + (own.held - theirs.held) / devices + (wins_tie ? 1 : 0);
    ahead += counts.higher + std::clamp<std::int64_t>(turns, 0, counts.equal);
  }
  return ahead;
}

}  // namespace hone::server
