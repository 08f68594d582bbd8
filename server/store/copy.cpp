#include "server/store/copy.h"

#include <fmt/ranges.h>

namespace hone::server {
namespace {

struct TableShape {
  const char* name;
  // Its key comes first.
  std::vector<const char*> columns;
  std::size_t key_columns = 1;
};

std::vector<TableShape> lasting_shapes() {
  return {{"jobs",
           {"id", "state", "priority", "shared_priority", "kind", "ranks", "end_time",
            "submitted_bytes", "owner", "needs", "request_id", "lease_id", "claim_id", "run_name",
            "model", "metadata", "lease", "record"}},
          {"events", {"job", "sequence", "event"}, 2},
          {"checkpoints", {"job", "step", "checkpoint"}, 2},
          {"readers", {"reader", "job"}, 2},
          {"files", {"id", "kind", "owner", "purpose", "upload", "expire_time", "record"}},
          {"holds", {"job", "part", R"("user")", "sha256", "size", "time"}, 4},
          // After the two whose triggers write it.
          {"storage", {R"("user")", "bytes"}},
          {"tokens", {"id", "secret_sha256", "token"}},
          {"users", {"name", "max_devices", "last_attempt", "last_preparation"}},
          {"device_time", {"owner", "day", "micros"}, 2},
          {"drained_workers", {"name"}},
          {"gpu_workers", {"name"}}};
}

std::string marks(std::size_t count) {
  return fmt::to_string(fmt::join(std::vector<const char*>(count, "?"), ", "));
}

void copy_table(const TableShape& table, Database& from, Database& to) {
  constexpr int kRowsAPage = 200;
  const std::string columns = fmt::to_string(fmt::join(table.columns, ", "));
  const std::string key =
      fmt::to_string(fmt::join(std::span(table.columns).first(table.key_columns), ", "));
  const std::string insert = fmt::format("INSERT INTO {} ({}) VALUES ({})", table.name, columns,
                                         marks(table.columns.size()));
  to.run(fmt::format("DELETE FROM {}", table.name));
  std::vector<Value> row;
  for (int left = 0; left == 0;) {
    const std::string after =
        row.empty() ? "" : fmt::format("WHERE ({}) > ({})", key, marks(table.key_columns));
    Rows rows = from.select(fmt::format("SELECT {} FROM {} {} ORDER BY {} LIMIT {}", columns,
                                        table.name, after, key, kRowsAPage),
                            std::span(row).first(row.empty() ? 0 : table.key_columns));
    for (left = kRowsAPage; rows.next(); --left) {
      row.clear();
      for (int column = 0; column < std::ssize(table.columns); ++column)
        row.push_back(rows.value(column));
      to.execute(insert, row);
    }
  }
}

// In one transaction of PostgreSQL's, each update of a user's total would be slower than the last.
void switch_triggers(Database& database, const char* how) {
  if (!database.writes_beside_others()) return;
  database.run_script(
      fmt::format("ALTER TABLE jobs {0} TRIGGER USER; ALTER TABLE holds {0} TRIGGER USER", how));
}

}  // namespace

bool is_empty(Tables& tables) {
  return !tables.database.integer(
      "SELECT 1 FROM jobs UNION ALL SELECT 1 FROM holds UNION ALL SELECT 1 FROM tokens LIMIT 1");
}

std::vector<JobId> jobs_with_long_keys(Tables& tables) {
  return tables.database
      .query(
          "SELECT id FROM jobs WHERE length(CAST(request_id AS BLOB)) > ?1 OR length(CAST(run_name "
          "AS BLOB)) > ?1 "
          "OR length(CAST(needs || owner AS BLOB)) > ?1 LIMIT 20",
          2600)
      .all_integers();
}

void copy_tables(Tables& from, Tables& to) {
  switch_triggers(to.database, "DISABLE");
  for (const TableShape& table : lasting_shapes()) copy_table(table, from.database, to.database);
  switch_triggers(to.database, "ENABLE");
  // The id of a job that was deleted is not given again.
  for (const char* table : {"jobs", "files"})
    to.database.set_last_id(table, from.database.last_id(table));
  if (to.database.writes_beside_others()) to.database.run_script("ANALYZE jobs, events, holds");
}

}  // namespace hone::server
