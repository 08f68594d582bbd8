#include "server/job_store.h"

#include <absl/strings/numbers.h>

#include "common/error.h"
#include "common/jobs.h"

namespace hone::server {
namespace {

constexpr std::int64_t kFormatVersion = 1;

// A job's columns repeat those fields of its record that queries need.
constexpr const char* kSchema = R"(
  CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    request_id TEXT UNIQUE,
    state INTEGER NOT NULL,
    priority INTEGER NOT NULL,
    lease_id TEXT,
    record BLOB NOT NULL);
  CREATE INDEX jobs_in_line ON jobs (state, priority DESC, id);
  CREATE UNIQUE INDEX jobs_by_lease ON jobs (lease_id) WHERE lease_id IS NOT NULL;

  CREATE TABLE events (
    job INTEGER NOT NULL REFERENCES jobs,
    sequence INTEGER NOT NULL,
    event BLOB NOT NULL,
    PRIMARY KEY (job, sequence)) WITHOUT ROWID;

  CREATE TABLE checkpoints (
    job INTEGER NOT NULL REFERENCES jobs,
    step INTEGER NOT NULL,
    checkpoint BLOB NOT NULL,
    PRIMARY KEY (job, step));

  CREATE TABLE blob_references (
    job INTEGER NOT NULL REFERENCES jobs,
    owner TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    PRIMARY KEY (job, owner, sha256)) WITHOUT ROWID;
  CREATE INDEX blob_references_by_hash ON blob_references (sha256);
)";

template <class Message>
std::vector<Message> all_of(Rows rows) {
  std::vector<Message> messages;
  while (rows.next()) messages.push_back(rows.message<Message>(0));
  return messages;
}

std::optional<JobRecord> first_of(Rows rows) {
  return rows.next() ? std::optional(rows.message<JobRecord>(0)) : std::nullopt;
}

}  // namespace

std::string job_name(JobId id) { return fmt::format("jobs/{}", id); }

JobId job_id(const std::string& name) {
  JobId id = 0;
  if (!name.starts_with("jobs/") || !absl::SimpleAtoi(name.substr(5), &id)) {
    refuse("'{}' is not the name of a job, which is like jobs/12", name);
  }
  return id;
}

JobStore::JobStore(const std::filesystem::path& file) : database_(file) {
  const std::int64_t version = database_.integer("PRAGMA user_version").value_or(0);
  if (version > kFormatVersion) {
    fail(Code::kFailedPrecondition, "{} has format {}, and this Hone reads up to {}", file.string(),
         version, kFormatVersion);
  }
  if (version > 0) return;
  transaction([&] {
    database_.run_script(fmt::format("{} PRAGMA user_version = {}", kSchema, kFormatVersion));
  });
}

void JobStore::insert(JobRecord& record, const std::string& request_id) {
  database_.run("INSERT INTO jobs VALUES (NULL, NULLIF(?, ''), 0, ?, NULL, x'')", request_id,
                record.job().spec().priority());
  record.mutable_job()->set_name(
      job_name(database_.integer("SELECT last_insert_rowid()").value_or(0)));
  update(record);
}

void JobStore::update(const JobRecord& record) {
  database_.run("UPDATE jobs SET state = ?, lease_id = NULLIF(?, ''), record = ? WHERE id = ?",
                record.job().state(), record.lease_id(), record, job_id(record.job().name()));
}

JobRecord JobStore::get(JobId id) {
  if (auto record = first_of(database_.query("SELECT record FROM jobs WHERE id = ?", id)))
    return *record;
  fail(Code::kNotFound, "there is no job {}", id);
}

std::optional<JobRecord> JobStore::find_by_request(const std::string& request_id) {
  return first_of(database_.query("SELECT record FROM jobs WHERE request_id = ?", request_id));
}

std::optional<JobRecord> JobStore::find_by_lease(const std::string& lease_id) {
  return first_of(database_.query("SELECT record FROM jobs WHERE lease_id = ?", lease_id));
}

std::vector<JobRecord> JobStore::list(JobId before, int limit) {
  return all_of<JobRecord>(database_.query(
      "SELECT record FROM jobs WHERE id < ? ORDER BY id DESC LIMIT ?", before, limit));
}

std::vector<JobRecord> JobStore::leased() {
  return all_of<JobRecord>(database_.query("SELECT record FROM jobs WHERE lease_id IS NOT NULL"));
}

std::optional<JobRecord> JobStore::first_waiting(
    v1::Job::State state, const std::function<bool(const v1::Job&)>& accept) {
  Rows rows = database_.query(
      "SELECT record FROM jobs WHERE state = ? AND lease_id IS NULL ORDER BY priority DESC, id",
      state);
  while (rows.next()) {
    if (auto record = rows.message<JobRecord>(0); accept(record.job())) return record;
  }
  return std::nullopt;
}

std::map<v1::Job::State, std::int64_t> JobStore::count_by_state() {
  std::map<v1::Job::State, std::int64_t> counts;
  for (Rows rows = database_.query("SELECT state, count(*) FROM jobs GROUP BY state");
       rows.next();) {
    counts[static_cast<v1::Job::State>(rows.integer(0))] = rows.integer(1);
  }
  return counts;
}

void JobStore::append(JobId id, v1::Event event) {
  const auto last = database_.integer("SELECT max(sequence) FROM events WHERE job = ?", id);
  event.set_sequence(last.value_or(0) + 1);
  *event.mutable_create_time() = timestamp_now();
  database_.run("INSERT INTO events VALUES (?, ?, ?)", id, event.sequence(), event);
}

std::vector<v1::Event> JobStore::events(JobId id, std::int64_t after_sequence, int limit) {
  return all_of<v1::Event>(database_.query(
      "SELECT event FROM events WHERE job = ? AND sequence > ? ORDER BY sequence LIMIT ?", id,
      after_sequence, limit));
}

void JobStore::put_checkpoint(JobId id, const v1::Checkpoint& checkpoint) {
  database_.run("REPLACE INTO checkpoints VALUES (?, ?, ?)", id, checkpoint.step(), checkpoint);
}

void JobStore::remove_checkpoint(JobId id, std::int64_t step) {
  database_.run("DELETE FROM checkpoints WHERE job = ? AND step = ?", id, step);
}

std::vector<v1::Checkpoint> JobStore::checkpoints(JobId id, std::int64_t after_step, int limit) {
  return all_of<v1::Checkpoint>(database_.query(
      "SELECT checkpoint FROM checkpoints WHERE job = ? AND step > ? ORDER BY step LIMIT ?", id,
      after_step, limit));
}

void JobStore::add_references(JobId id, const std::string& owner, const Files& files) {
  for (const v1::File& file : files) {
    database_.run("INSERT OR IGNORE INTO blob_references VALUES (?, ?, ?)", id, owner,
                  file.sha256());
  }
}

std::vector<std::string> JobStore::drop_references(JobId id, const std::string& owner) {
  std::vector<std::string> hashes;
  Rows rows = database_.query(
      "DELETE FROM blob_references WHERE job = ? AND owner = ? RETURNING sha256", id, owner);
  while (rows.next()) hashes.push_back(rows.bytes(0));
  return hashes;
}

bool JobStore::is_referenced(const std::string& sha256) {
  return database_.integer("SELECT 1 FROM blob_references WHERE sha256 = ?", sha256).has_value();
}

}  // namespace hone::server
