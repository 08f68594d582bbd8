#include "server/store/checks.h"

#include <fmt/format.h>

#include "server/base/placement.h"

namespace hone::server {

std::vector<std::string> check_tables(Tables& tables) {
  std::vector<std::string> findings;
  const auto each = [&](const char* finding, const std::vector<std::string>& texts) {
    for (const std::string& text : texts) findings.push_back(fmt::format("{}: {}", finding, text));
  };
  const auto orphans = [&](const char* table, const char* but) {
    return tables.database
        .query(fmt::format("SELECT DISTINCT job FROM {0} WHERE job != {1} AND "
                           "NOT EXISTS (SELECT 1 FROM jobs WHERE id = {0}.job)",
                           table, but))
        .all_text();
  };
  each("the database is damaged", tables.database.find_damage());
  each("events are left of a job that is gone", orphans("events", "-1"));
  each("checkpoints are left of a job that is gone", orphans("checkpoints", "-1"));
  each("blobs are held by a job that is gone", orphans("holds", "0"));
  each("a user's storage is miscounted", tables.database
                                             .query(R"(SELECT who FROM (
                       SELECT "user" AS who, -bytes AS size FROM storage
                       UNION ALL SELECT owner, submitted_bytes FROM jobs
                       UNION ALL SELECT "user", max(size) FROM holds GROUP BY sha256, "user") AS sizes
                     GROUP BY who HAVING sum(size) != 0)")
                                             .all_text());
  return findings;
}

bool columns_agree(Tables& tables, const JobRecord& record) {
  const v1::Job& job = record.job();
  return tables.database.integer(
             "SELECT (state, coalesce(lease_id, ''), owner, needs, priority) = (?, ?, ?, ?, ?) "
             "FROM jobs WHERE id = ?",
             job.state(), record.lease_id(), job.owner(), needs_of(job), job.spec().priority(),
             job_id(job.name())) == 1;
}

std::int64_t count_checkpoints(Tables& tables, JobId job) {
  return tables.database.integer("SELECT count(*) FROM checkpoints WHERE job = ?", job).value_or(0);
}

std::set<std::pair<std::string, std::string>> references_of(Tables& tables, JobId job) {
  std::set<std::pair<std::string, std::string>> all;
  Rows rows = tables.database.query("SELECT part, sha256 FROM holds WHERE job = ?", job);
  while (rows.next()) all.emplace(rows.bytes(0), rows.bytes(1));
  return all;
}

}  // namespace hone::server
