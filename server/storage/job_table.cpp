#include "server/storage/job_table.h"

#include <absl/strings/numbers.h>

#include <algorithm>

#include "common/error.h"
#include "server/placement.h"

namespace hone::server {
namespace {

// Each user has request ids of their own. No user's name holds a space.
std::string request_key(const std::string& owner, const std::string& request_id) {
  return request_id.empty() ? "" : owner + " " + request_id;
}

bool goes_before(const JobRecord& one, const JobRecord& other) {
  return std::pair(other.job().spec().priority(), job_id(one.job().name())) <
         std::pair(one.job().spec().priority(), job_id(other.job().name()));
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

void JobTable::insert(JobRecord& record, const std::string& request_id) {
  const v1::Job& job = record.job();
  database_.run(
      "INSERT INTO jobs (request_id, state, priority, record, owner, submitted_bytes) "
      "VALUES (NULLIF(?, ''), 0, ?, x'', ?, ?)",
      request_key(job.owner(), request_id), job.spec().priority(), job.owner(),
      record.ByteSizeLong());
  record.mutable_job()->set_name(
      job_name(database_.integer("SELECT last_insert_rowid()").value_or(0)));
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

std::optional<JobRecord> JobTable::find(JobId id) {
  return database_.query("SELECT record FROM jobs WHERE id = ?", id).first<JobRecord>();
}

std::optional<JobRecord> JobTable::find_by_request(const std::string& owner,
                                                   const std::string& request_id) {
  return database_
      .query("SELECT record FROM jobs WHERE request_id = ?", request_key(owner, request_id))
      .first<JobRecord>();
}

std::optional<JobRecord> JobTable::find_by_claim(const std::string& claim_id) {
  return database_.query("SELECT record FROM jobs WHERE claim_id = ?", claim_id).first<JobRecord>();
}

std::optional<JobRecord> JobTable::find_by_lease(const std::string& lease_id) {
  return database_.query("SELECT record FROM jobs WHERE lease_id = ?", lease_id).first<JobRecord>();
}

std::vector<v1::Job> JobTable::list(const std::optional<std::string>& owner, JobId before,
                                    int limit) {
  const auto sql = [](const char* filter) {
    return fmt::format("SELECT record FROM jobs WHERE id < ?1 {} ORDER BY id DESC LIMIT ?2",
                       filter);
  };
  Rows rows = owner ? database_.query(sql("AND owner = ?3"), before, limit, *owner)
                    : database_.query(sql(""), before, limit);
  std::vector<v1::Job> jobs;
  while (rows.next()) {
    auto record = rows.message<JobRecord>(0);
    v1::Job& job = *record.mutable_job();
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

std::vector<JobRecord> JobTable::leased() {
  return database_.query("SELECT record FROM jobs WHERE lease_id IS NOT NULL").all<JobRecord>();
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
  const std::string in_line =
      "FROM jobs INDEXED BY jobs_in_line WHERE lease_id IS NULL AND state = ?";
  std::vector<JobRecord> found;
  for (std::string needs;;) {
    const auto next =
        database_
            .query("SELECT needs " + in_line + " AND needs > ? ORDER BY needs LIMIT 1", state,
                   needs)
            .all_text();
    if (next.empty()) break;
    needs = next.front();
    Rows alike =
        database_.query("SELECT record " + in_line +
                            " AND needs = ? AND priority >= ? ORDER BY priority DESC, id LIMIT ?",
                        state, needs, min_priority, limit);
    const auto head = alike.first<JobRecord>();
    if (!head || !accept(head->job())) continue;
    found.push_back(*head);
    for (JobRecord& record : alike.all<JobRecord>()) found.push_back(std::move(record));
  }
  std::ranges::sort(found, goes_before);
  if (limit >= 0 && std::ssize(found) > limit) found.resize(limit);
  return found;
}

std::int64_t JobTable::count_ahead_of(const v1::Job& job) {
  return database_
      .integer(
          "SELECT count(*) FROM jobs INDEXED BY jobs_in_line WHERE lease_id IS NULL AND state = ?1 "
          "AND needs = ?2 AND priority >= ?3 AND (priority > ?3 OR id < ?4)",
          job.state(), needs_of(job), job.spec().priority(), job_id(job.name()))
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
  Rows rows =
      database_.query("SELECT event FROM events WHERE job = ? AND sequence > ? ORDER BY sequence",
                      id, after_sequence);
  while (rows.next()) {
    if (!visit(rows.message<v1::Event>(0))) return;
  }
}

void JobTable::put_checkpoint(JobId id, const v1::Checkpoint& checkpoint) {
  database_.run("REPLACE INTO checkpoints VALUES (?, ?, ?)", id, checkpoint.step(), checkpoint);
}

void JobTable::remove_checkpoint(JobId id, std::int64_t step) {
  database_.run("DELETE FROM checkpoints WHERE job = ? AND step = ?", id, step);
}

std::vector<v1::Checkpoint> JobTable::checkpoints(JobId id, std::int64_t after_step, int limit) {
  return database_
      .query("SELECT checkpoint FROM checkpoints WHERE job = ? AND step > ? ORDER BY step LIMIT ?",
             id, after_step, limit)
      .all<v1::Checkpoint>();
}

}  // namespace hone::server
