#include "server/store/job_table.h"

#include <absl/strings/numbers.h>

#include <algorithm>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/base/text.h"
#include "server/base/placement.h"

namespace hone::server {
namespace {

using namespace std::string_literals;

// Each user has request ids of their own. No user's name holds a space.
std::string request_key(const std::string& owner, const std::string& request_id) {
  return request_id.empty() ? "" : owner + " " + request_id;
}

constexpr const char* kSelectJobs = "SELECT record, id, state, owner FROM jobs ";

// A line for each entry, in which the other lines' text cannot be found.
std::string metadata_line(const std::string& key, const std::string& value) {
  return fmt::format("\n{:?}={:?}", key, value);
}

void visit_events(Rows rows, const std::function<bool(v1::Event)>& visit) {
  while (rows.next()) {
    std::optional<v1::Event> event = rows.message<v1::Event>(0);
    if (!event || event->sequence() != rows.integer(1)) {
      event = message_event(v1::Event::Message::WARNING, kDamagedEvent);
      event->set_sequence(rows.integer(1));
    }
    if (!visit(*std::move(event))) return;
  }
}

// Of two owners' jobs.
bool goes_before(const JobRecord& one, const JobRecord& other) {
  return std::pair(shared_priority(other.job()), job_id(one.job().name())) <
         std::pair(shared_priority(one.job()), job_id(other.job().name()));
}

// Each owner's jobs go in the order of their own priorities, and the first of each compete.
std::vector<JobRecord> in_turns(std::map<std::string, std::vector<JobRecord>> by_owner, int limit) {
  for (auto& [owner, records] : by_owner) {
    std::ranges::sort(records, {}, [](const JobRecord& record) {
      return std::pair(record.job().spec().priority(), -job_id(record.job().name()));
    });
  }
  std::vector<JobRecord> line;
  while (!by_owner.empty() && std::ssize(line) != limit) {
    const auto next = std::ranges::min_element(
        by_owner, goes_before,
        [](const auto& entry) -> const JobRecord& { return entry.second.back(); });
    line.push_back(std::move(next->second.back()));
    next->second.pop_back();
    if (next->second.empty()) by_owner.erase(next);
  }
  return line;
}

}  // namespace

std::string job_name(JobId id) { return fmt::format("jobs/{}", id); }

JobId job_id(const std::string& name) {
  JobId id = 0;
  if (!name.starts_with("jobs/") || !absl::SimpleAtoi(name.substr(5), &id)) {
    refuse("'{}' is not a job's id, which is a number; `hone jobs` lists them",
           name.starts_with("jobs/") ? name.substr(5) : name);
  }
  return id;
}

void JobTable::insert(JobRecord& record, const std::string& request_id) {
  const v1::Job& job = record.job();
  database_.run(
      "INSERT INTO jobs (request_id, state, priority, record, owner, submitted_bytes) "
      "VALUES (NULLIF(?, ''), 0, ?, x'', ?, ?)",
      request_key(job.owner(), request_id), job.spec().priority(), job.owner(),
      record.ByteSizeLong());
  record.mutable_job()->set_name(
      job_name(database_.integer("SELECT last_insert_rowid()").value_or(0)));
  describe(job);
}

void JobTable::describe(const v1::Job& job) {
  std::string metadata;
  for (const auto& [key, value] : job.metadata()) metadata += metadata_line(key, value);
  database_.run(
      "UPDATE jobs SET (shared_priority, kind, run_name, model, metadata) = "
      "(?, ?, NULLIF(?, ''), ?, ?) WHERE id = ?",
      shared_priority(job), job.kind(), job.spec().run_name(), job.spec().model_name_or_path(),
      metadata, job_id(job.name()));
}

void JobTable::update(const JobRecord& record) {
  const v1::Job& job = record.job();
  const JobId id = job_id(job.name());
  database_.run("UPDATE jobs SET record = ? WHERE id = ?", record, id);
  // Most changes leave these as they are, and then no index is written.
  database_.run(
      "UPDATE jobs SET (state, lease_id, claim_id, needs, end_time) = "
      "  (?1, NULLIF(?2, ''), NULLIF(?3, ''), ?4, NULLIF(?5, 0)) "
      "WHERE id = ?6 AND (state, lease_id, needs) IS NOT (?1, NULLIF(?2, ''), ?4)",
      job.state(), record.lease_id(), record.claim_id(), needs_of(job), job.end_time().seconds(),
      id);
}

void JobTable::remove(JobId id) {
  database_.run("DELETE FROM events WHERE job = ?", id);
  database_.run("DELETE FROM checkpoints WHERE job = ?", id);
  database_.run("DELETE FROM jobs WHERE id = ?", id);
}

std::optional<JobRecord> JobTable::next_record(Rows& rows) {
  if (!rows.next()) return std::nullopt;
  const JobId id = rows.integer(1);
  std::optional<JobRecord> record = rows.message<JobRecord>(0);
  if (record && record->job().name() == job_name(id) && record->job().state() == rows.integer(2) &&
      record->job().owner() == rows.bytes(3))
    return record;
  if (rows.integer(2) != v1::Job::FAILED) damaged_.insert(id);
  record.emplace().set_damaged(true);
  v1::Job& job = *record->mutable_job();
  job.set_name(job_name(id));
  job.set_owner(as_valid_utf8(rows.bytes(3)));
  job.set_state(v1::Job::FAILED);
  job.set_state_reason(fmt::format(
      "the server's record of job {} is damaged; its log and its checkpoints can still be fetched",
      id));
  return record;
}

void JobTable::take_out_of_line(JobId id) {
  database_.run("UPDATE jobs SET (state, lease_id, claim_id) = (?, NULL, NULL) WHERE id = ?",
                v1::Job::FAILED, id);
}

std::optional<JobRecord> JobTable::find(JobId id) {
  Rows rows = database_.query(kSelectJobs + "WHERE id = ?"s, id);
  return next_record(rows);
}

std::optional<JobRecord> JobTable::find_by(const char* column, const std::string& value) {
  Rows rows = database_.query(fmt::format("{}WHERE {} = ?", kSelectJobs, column), value);
  return next_record(rows);
}

std::optional<JobRecord> JobTable::find_by_request(const std::string& owner,
                                                   const std::string& request_id) {
  return find_by("request_id", request_key(owner, request_id));
}

std::optional<std::string> JobTable::last_request(const std::string& owner,
                                                  const std::string& prefix) {
  const std::string key = request_key(owner, prefix);
  Rows rows = database_.query(
      "SELECT request_id FROM jobs WHERE request_id > ? AND request_id < ? ORDER BY +id DESC LIMIT "
      "1",
      key, key + "~");
  return rows.next() ? std::optional(rows.bytes(0).substr(owner.size() + 1)) : std::nullopt;
}

std::optional<JobRecord> JobTable::find_by_claim(const std::string& claim_id) {
  return find_by("claim_id", claim_id);
}

std::optional<JobRecord> JobTable::find_by_lease(const std::string& lease_id) {
  return find_by("lease_id", lease_id);
}

std::vector<JobId> JobTable::named(const std::string& run_name,
                                   const std::optional<std::string>& owner) {
  return database_
      .query(
          "SELECT id FROM jobs INDEXED BY jobs_by_name WHERE run_name = ? AND kind != ? AND (? OR "
          "owner = ?) "
          "ORDER BY id DESC LIMIT 5",
          run_name, v1::Job::CHECK, owner ? 0 : 1, owner.value_or(""))
      .all_integers();
}

std::vector<v1::Job> JobTable::list(const JobFilter& filter, JobId before, int limit) {
  std::int64_t state_bits = filter.states.empty() ? -1 : 0;
  for (const int state : filter.states) {
    if (!v1::Job::State_IsValid(state)) refuse("there is no state {}", state);
    state_bits |= 1 << state;
  }
  Json lines = Json::array();
  for (const auto& [key, value] : filter.metadata.value_or(std::map<std::string, std::string>()))
    lines.push_back(metadata_line(key, value));
  const char* has_metadata =
      !filter.metadata ? "?7 = '[]'"
      : lines.empty()  ? "metadata = '' AND ?7 = '[]'"
                      : "NOT EXISTS (SELECT 1 FROM json_each(?7) WHERE NOT instr(metadata, value))";
  // Only a plain comparison of the owner uses its index.
  Rows rows = database_.query(
      fmt::format(
          "{}WHERE id < ?1 AND {} AND (?3 >> state) & 1 AND ?4 IN (0, kind) AND "
          "(?5 = '' OR instr(lower(run_name), lower(?5)) OR instr(lower(model), lower(?5))) "
          "AND {} ORDER BY id DESC LIMIT ?6",
          kSelectJobs, filter.owner ? "owner = ?2" : "?2 = ''", has_metadata),
      before, filter.owner.value_or(""), state_bits, filter.kind, filter.search, limit,
      lines.dump());
  std::vector<v1::Job> jobs;
  while (std::optional<JobRecord> record = next_record(rows)) {
    v1::Job& job = *record->mutable_job();
    job.clear_generation();
    job.clear_result();
    // One input for each key is enough for `why_not`. A copy leaves behind the room of what was
    // cleared.
    auto& inputs = *job.mutable_inputs();
    const auto key_of = [](const v1::File& file) {
      return file.path().substr(0, file.path().find('/'));
    };
    const auto is_alike = [&](const v1::File& one, const v1::File& other) {
      return key_of(one) == key_of(other);
    };
    inputs.erase(std::unique(inputs.begin(), inputs.end(), is_alike), inputs.end());
    jobs.push_back(job);
  }
  return jobs;
}

std::vector<JobId> JobTable::ids() { return database_.query("SELECT id FROM jobs").all_integers(); }

std::vector<JobRecord> JobTable::all_records(Rows rows) {
  std::vector<JobRecord> records;
  while (std::optional<JobRecord> record = next_record(rows)) records.push_back(*std::move(record));
  return records;
}

std::vector<JobRecord> JobTable::leased() {
  return all_records(database_.query(kSelectJobs + "WHERE lease_id IS NOT NULL"s));
}

std::vector<JobRecord> JobTable::chats() {
  return all_records(
      database_.query(fmt::format("{}WHERE kind = {}", kSelectJobs, +v1::Job::CHAT)));
}

std::vector<JobId> JobTable::ended_before(std::int64_t seconds_since_1970) {
  return database_.query("SELECT id FROM jobs WHERE end_time < ?", seconds_since_1970)
      .all_integers();
}

std::map<v1::Job::State, std::int64_t> JobTable::count_by_state() {
  std::map<v1::Job::State, std::int64_t> counts;
  Rows rows = database_.query("SELECT state, count(*) FROM jobs GROUP BY state");
  while (rows.next()) counts[static_cast<v1::Job::State>(rows.integer(0))] = rows.integer(1);
  return counts;
}

std::vector<JobRecord> JobTable::waiting(v1::Job::State state, std::int64_t min_priority, int limit,
                                         const std::function<bool(const v1::Job&)>& accept) {
  const std::string in_line = "INDEXED BY jobs_in_line WHERE lease_id IS NULL AND state = ? ";
  const auto first_text = [](Rows rows) {
    return rows.next() ? std::optional(rows.bytes(0)) : std::nullopt;
  };
  const auto needs_after = [&](const std::string& needs) {
    return first_text(database_.query(
        "SELECT needs FROM jobs " + in_line + "AND needs > ? ORDER BY needs LIMIT 1", state,
        needs));
  };
  const auto owner_from = [&](const std::string& needs, const std::string& least) {
    return first_text(database_.query(
        "SELECT owner FROM jobs " + in_line + "AND needs = ? AND owner >= ? ORDER BY owner LIMIT 1",
        state, needs, least));
  };
  std::map<std::string, std::vector<JobRecord>> by_owner;
  for (auto needs = needs_after(""); needs; needs = needs_after(*needs)) {
    std::optional<bool> suits;
    // A space comes before every letter of a name.
    for (auto owner = owner_from(*needs, ""); owner && suits != false;
         owner = owner_from(*needs, *owner + " ")) {
      Rows alike = database_.query(
          kSelectJobs + in_line +
              "AND needs = ? AND owner = ? AND priority >= ? ORDER BY priority DESC, id",
          state, *needs, *owner, min_priority);
      for (int taken = 0; taken != limit;) {
        std::optional<JobRecord> record = next_record(alike);
        if (!record) break;
        if (record->damaged()) continue;
        if (!suits) suits = accept(record->job());
        if (!*suits) break;
        by_owner[*owner].push_back(*std::move(record));
        ++taken;
      }
    }
  }
  return in_turns(std::move(by_owner), limit);
}

std::int64_t JobTable::count_ahead_of(const v1::Job& job) {
  return database_
      .integer(
          "SELECT count(*) FROM jobs INDEXED BY jobs_in_line WHERE lease_id IS NULL AND state = ?1 "
          "AND needs = ?2 AND iif(owner = ?3, (priority, -id) > (?4, -?6), (shared_priority, -id) "
          "> (?5, -?6))",
          job.state(), needs_of(job), job.owner(), job.spec().priority(), shared_priority(job),
          job_id(job.name()))
      .value_or(0);
}

void JobTable::append(JobId id, v1::Event& event) {
  const auto last = database_.integer("SELECT max(sequence) FROM events WHERE job = ?", id);
  event.set_sequence(last.value_or(0) + 1);
  *event.mutable_create_time() = timestamp_now();
  database_.run("INSERT INTO events VALUES (?, ?, ?)", id, event.sequence(), event);
}

void JobTable::read_events(JobId id, std::int64_t after_sequence,
                           const std::function<bool(v1::Event)>& visit) {
  visit_events(
      database_.query(
          "SELECT event, sequence FROM events WHERE job = ? AND sequence > ? ORDER BY sequence", id,
          after_sequence),
      visit);
}

void JobTable::read_events_before(JobId id, std::int64_t sequence,
                                  const std::function<bool(v1::Event)>& visit) {
  visit_events(database_.query("SELECT event, sequence FROM events WHERE job = ? AND sequence < ? "
                               "ORDER BY sequence DESC",
                               id, sequence),
               visit);
}

void JobTable::put_checkpoint(JobId id, const v1::Checkpoint& checkpoint) {
  database_.run("REPLACE INTO checkpoints VALUES (?, ?, ?)", id, checkpoint.step(), checkpoint);
}

void JobTable::remove_checkpoint(JobId id, std::int64_t step) {
  database_.run("DELETE FROM checkpoints WHERE job = ? AND step = ?", id, step);
}

std::optional<v1::Checkpoint> JobTable::resume_point(JobId id) {
  Rows rows =
      database_.query("SELECT checkpoint FROM checkpoints WHERE job = ? ORDER BY step DESC", id);
  while (rows.next()) {
    std::optional<v1::Checkpoint> checkpoint = rows.message<v1::Checkpoint>(0);
    if (checkpoint && !checkpoint->files().empty() && !checkpoint->model_only()) return checkpoint;
  }
  return std::nullopt;
}

std::vector<v1::Checkpoint> JobTable::checkpoints(JobId id, std::int64_t after_step, int limit) {
  return database_
      .query("SELECT checkpoint FROM checkpoints WHERE job = ? AND step > ? ORDER BY step LIMIT ?",
             id, after_step, limit)
      .all<v1::Checkpoint>();
}

}  // namespace hone::server
