#include "server/store/job_table.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/base/text.h"
#include "common/spec/resolve.h"
#include "server/base/placement.h"
#include "server/base/rank_assignment.h"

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

std::string metadata_of(const v1::Job& job) {
  std::string lines;
  for (const auto& [key, value] : job.metadata()) lines += metadata_line(key, value);
  return lines;
}

// It stays the same from one report to the next.
std::optional<Bytes> outline_of(const JobRecord& record) {
  if (record.lease_id().empty()) return std::nullopt;
  JobRecord outline;
  outline.set_lease_id(record.lease_id());
  outline.set_claim_id(record.claim_id());
  outline.set_lease_holder(record.lease_holder());
  outline.set_lease_start_time(record.lease_start_time());
  outline.set_device(record.device());
  for (const RankAssignment& assigned : record.replicas())
    (*outline.add_replicas() = assigned).clear_lease_events();
  const v1::Job& whole = record.job();
  v1::Job& job = *outline.mutable_job();
  job.set_name(whole.name());
  job.set_kind(whole.kind());
  job.set_owner(whole.owner());
  job.set_worker(whole.worker());
  job.set_stopping(whole.stopping());
  if (whole.has_max_priority()) job.set_max_priority(whole.max_priority());
  job.mutable_spec()->set_priority(whole.spec().priority());
  job.mutable_summary()->set_total_steps(whole.summary().total_steps());
  return Bytes{outline.SerializeAsString()};
}

// Whether a column changes. What a job needs changes only with its state.
bool has_moved(const JobRecord& before, const JobRecord& after) {
  const auto is_done = &RankAssignment::done;
  return before.job().state() != after.job().state() || before.lease_id() != after.lease_id() ||
         before.job().stopping() != after.job().stopping() ||
         !std::ranges::equal(before.replicas(), after.replicas(), {}, is_done, is_done);
}

// The conditions of a WHERE, and their values.
struct Conditions {
  std::vector<std::string> texts;
  std::vector<Value> values;

  void add(std::string text, std::initializer_list<Value> more = {}) {
    texts.push_back(std::move(text));
    values.insert(values.end(), more);
  }
};

// States and kinds stand in the text, where a planner can weigh them.
Conditions conditions_of(const JobFilter& filter) {
  Conditions all;
  for (const int state : filter.states) {
    if (!v1::Job::State_IsValid(state)) refuse("there is no state {}", state);
  }
  if (!v1::Job::Kind_IsValid(filter.kind)) refuse("there is no kind {}", +filter.kind);
  if (!filter.states.empty()) all.add(fmt::format("state IN ({})", fmt::join(filter.states, ",")));
  if (filter.kind != v1::Job::KIND_UNSPECIFIED) all.add(fmt::format("kind = {}", +filter.kind));
  if (filter.owner) all.add("owner = ?", {*filter.owner});
  if (filter.reader) all.add("id IN (SELECT job FROM readers WHERE reader = ?)", {*filter.reader});
  if (const std::string text = absl::AsciiStrToLower(filter.search); !text.empty())
    all.add("(instr(lower(run_name), ?) > 0 OR instr(lower(model), ?) > 0)", {text, text});
  if (!filter.metadata) return all;
  if (filter.metadata->empty()) all.add("metadata = ''");
  // No job has more.
  if (filter.metadata->size() > 16) return {{"FALSE"}};
  for (const auto& [key, value] : *filter.metadata)
    all.add("instr(metadata, ?) > 0", {metadata_line(key, value)});
  return all;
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

v1::Job without_bulk(v1::Job job) {
  job.clear_generation();
  job.clear_result();
  // One input for each key is enough for `why_not`.
  auto& inputs = *job.mutable_inputs();
  const auto is_alike = [&](const v1::File& one, const v1::File& other) {
    return spec::key_of_input(one.path()) == spec::key_of_input(other.path());
  };
  inputs.erase(std::unique(inputs.begin(), inputs.end(), is_alike), inputs.end());
  // A copy leaves behind the room of what was cleared.
  return {job};
}

void JobTable::insert(JobRecord& record, const std::string& request_id) {
  const v1::Job& job = record.job();
  const auto id = database_.integer(
      "INSERT INTO jobs (request_id, state, priority, record, owner, submitted_bytes, "
      "  shared_priority, kind, run_name, model, metadata, ranks) "
      "VALUES (NULLIF(?, ''), 0, ?, ?, ?, ?, ?, ?, NULLIF(?, ''), ?, ?, ?) RETURNING id",
      request_key(job.owner(), request_id), job.spec().priority(), Bytes(), job.owner(),
      record.ByteSizeLong(), shared_priority(job), job.kind(), job.spec().run_name(),
      job.spec().model_name_or_path(), metadata_of(job), job.spec().num_processes());
  record.mutable_job()->set_name(job_name(id.value_or(0)));
}

void JobTable::describe(const v1::Job& job) {
  database_.run(
      "UPDATE jobs SET (shared_priority, kind, run_name, model, metadata, ranks) = "
      "(?, ?, NULLIF(?, ''), ?, ?, ?) WHERE id = ?",
      shared_priority(job), job.kind(), job.spec().run_name(), job.spec().model_name_or_path(),
      metadata_of(job), job.spec().num_processes(), job_id(job.name()));
}

void JobTable::update(const JobRecord& record, const JobRecord* before) {
  const v1::Job& job = record.job();
  const JobId id = job_id(job.name());
  if (before && !has_moved(*before, record))
    return database_.run("UPDATE jobs SET record = ? WHERE id = ?", record, id);
  database_.run(
      "UPDATE jobs SET (record, state, lease_id, claim_id, lease, needs, end_time) = "
      "(?, ?, NULLIF(?, ''), NULLIF(?, ''), ?, ?, NULLIF(?, 0)) WHERE id = ?",
      record, job.state(), record.lease_id(), record.claim_id(), outline_of(record), needs_of(job),
      job.end_time().seconds(), id);
}

void JobTable::set_readers(const v1::Job& job) {
  database_.run("DELETE FROM readers WHERE job = ?", job_id(job.name()));
  for (const std::string& reader : job.readers())
    database_.run("INSERT INTO readers VALUES (?, ?)", reader, job_id(job.name()));
}

void JobTable::remove(JobId id) {
  database_.run("DELETE FROM events WHERE job = ?", id);
  database_.run("DELETE FROM checkpoints WHERE job = ?", id);
  database_.run("DELETE FROM readers WHERE job = ?", id);
  database_.run("DELETE FROM jobs WHERE id = ?", id);
}

std::optional<JobRecord> JobTable::next_record(Rows& rows) {
  if (!rows.next()) return std::nullopt;
  const JobId id = rows.integer(1);
  std::optional<JobRecord> record = rows.message<JobRecord>(0);
  if (record && record->job().name() == job_name(id) && record->job().state() == rows.integer(2) &&
      record->job().owner() == rows.bytes(3))
    return record;
  if (rows.integer(2) != v1::Job::FAILED) damaged_.add(id);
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

bool JobTable::take_out_of_line(JobId id) {
  return database_
      .integer(
          "UPDATE jobs SET (state, lease_id, claim_id, lease) = (?1, NULL, NULL, NULL) "
          "WHERE id = ?2 AND state != ?1 RETURNING 1",
          v1::Job::FAILED, id)
      .has_value();
}

std::optional<JobRecord> JobTable::find(JobId id) {
  return find_where(" WHERE id = ?" + database_.for_update(), id);
}

std::optional<JobRecord> JobTable::find_by(const char* column, const std::string& value) {
  return find_where(fmt::format(" WHERE {} = ?{}", column, database_.for_update()), value);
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
      .query("SELECT id FROM jobs" + database_.indexed_by("jobs_by_name") +
                 " WHERE run_name = ? AND kind != ? AND (? = 1 OR owner = ?) "
                 "ORDER BY id DESC LIMIT 5",
             run_name, v1::Job::CHECK, owner ? 0 : 1, owner.value_or(""))
      .all_integers();
}

std::vector<v1::Job> JobTable::list(const JobFilter& filter, JobId first, JobId before, int limit) {
  Conditions all = conditions_of(filter);
  all.add("id >= ? AND id < ?", {first, before});
  all.values.emplace_back(sql_limit(limit));
  Rows rows = database_.select(
      fmt::format("{}{} WHERE {} ORDER BY id DESC LIMIT ?", kSelectJobs,
                  filter.owner ? database_.indexed_by("jobs_by_owner") : database_.indexed_by(""),
                  fmt::join(all.texts, " AND ")),
      all.values);
  std::vector<v1::Job> jobs;
  while (std::optional<JobRecord> record = next_record(rows))
    jobs.push_back(without_bulk(std::move(*record->mutable_job())));
  return jobs;
}

std::vector<JobId> JobTable::ids() {
  return database_.query("SELECT id FROM jobs ORDER BY id").all_integers();
}

JobId JobTable::last_id() { return database_.integer("SELECT max(id) FROM jobs").value_or(0); }

std::vector<JobRecord> JobTable::all_records(Rows rows) {
  std::vector<JobRecord> records;
  while (std::optional<JobRecord> record = next_record(rows)) records.push_back(*std::move(record));
  return records;
}

std::vector<JobRecord> JobTable::leased() {
  return all_records(database_.query(kSelectJobs + "WHERE lease_id IS NOT NULL"s));
}

std::vector<JobRecord> JobTable::lease_outlines() {
  return database_.query("SELECT lease FROM jobs WHERE lease_id IS NOT NULL").all<JobRecord>();
}

std::map<JobId, std::string> JobTable::packed_outlines() {
  std::map<JobId, std::string> all;
  Rows rows = database_.query("SELECT id, lease FROM jobs WHERE lease_id IS NOT NULL");
  while (rows.next()) all[rows.integer(0)] = rows.bytes(1);
  return all;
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

std::int64_t JobTable::last_sequence(JobId id) {
  return database_.integer("SELECT max(sequence) FROM events WHERE job = ?", id).value_or(0);
}

void JobTable::append(JobId id, const v1::Event& event) {
  database_.run("INSERT INTO events VALUES (?, ?, ?)", id, event.sequence(), event);
}

// PostgreSQL sends all the rows of a query, also to a reader that wants only the first few.
void JobTable::read_pages(const std::string& sql, JobId id, std::int64_t sequence,
                          const std::function<bool(v1::Event)>& visit) {
  for (int page = 32, left = 0; left == 0; page = std::min(2 * page, 256)) {
    Rows rows = database_.query(sql, id, sequence, page);
    for (left = page; rows.next(); --left) {
      sequence = rows.integer(1);
      std::optional<v1::Event> event = rows.message<v1::Event>(0);
      if (!event || event->sequence() != sequence) {
        event = message_event(v1::Event::Message::WARNING, kDamagedEvent);
        event->set_sequence(sequence);
      }
      if (!visit(*std::move(event))) return;
    }
  }
}

void JobTable::read_events(JobId id, std::int64_t after_sequence,
                           const std::function<bool(v1::Event)>& visit) {
  read_pages(
      "SELECT event, sequence FROM events WHERE job = ? AND sequence > ? ORDER BY sequence LIMIT ?",
      id, after_sequence, visit);
}

void JobTable::read_events_before(JobId id, std::int64_t sequence,
                                  const std::function<bool(v1::Event)>& visit) {
  read_pages(
      "SELECT event, sequence FROM events WHERE job = ? AND sequence < ? "
      "ORDER BY sequence DESC LIMIT ?",
      id, sequence, visit);
}

void JobTable::put_checkpoint(JobId id, const v1::Checkpoint& checkpoint) {
  database_.run(
      "INSERT INTO checkpoints VALUES (?1, ?2, ?3) "
      "ON CONFLICT (job, step) DO UPDATE SET checkpoint = ?3",
      id, checkpoint.step(), checkpoint);
}

void JobTable::remove_checkpoint(JobId id, std::int64_t step) {
  database_.run("DELETE FROM checkpoints WHERE job = ? AND step = ?", id, step);
}

std::optional<v1::Checkpoint> JobTable::resume_point(JobId id) {
  for (std::int64_t before = INT64_MAX;;) {
    Rows rows = database_.query(
        "SELECT checkpoint, step FROM checkpoints WHERE job = ? AND step < ? "
        "ORDER BY step DESC LIMIT 1",
        id, before);
    if (!rows.next()) return std::nullopt;
    std::optional<v1::Checkpoint> checkpoint = rows.message<v1::Checkpoint>(0);
    if (checkpoint && !checkpoint->files().empty() && !checkpoint->model_only()) return checkpoint;
    before = rows.integer(1);
  }
}

std::vector<v1::Checkpoint> JobTable::checkpoints(JobId id, std::int64_t after_step, int limit) {
  return database_
      .query("SELECT checkpoint FROM checkpoints WHERE job = ? AND step > ? ORDER BY step LIMIT ?",
             id, after_step, sql_limit(limit))
      .all<v1::Checkpoint>();
}

}  // namespace hone::server
