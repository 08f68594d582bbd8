#include "server/store/sqlite_schema.h"

#include <spdlog/spdlog.h>

#include "common/base/error.h"
#include "common/base/files.h"
#include "common/base/hash.h"
#include "common/base/jobs.h"
#include "server/store/common_schema.h"

namespace hone::server {
namespace {

constexpr std::int64_t kOldestVersion = 2;

// A job's columns repeat those fields of its record that queries need.
constexpr const char* kJobs = R"(
  CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    request_id TEXT UNIQUE,
    state INTEGER NOT NULL,
    priority INTEGER NOT NULL,
    lease_id TEXT,
    record BLOB NOT NULL,
    owner TEXT NOT NULL DEFAULT '',
    needs TEXT NOT NULL DEFAULT '',
    claim_id TEXT,
    end_time INTEGER,
    submitted_bytes INTEGER NOT NULL DEFAULT 0);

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

  CREATE UNIQUE INDEX jobs_by_lease ON jobs (lease_id) WHERE lease_id IS NOT NULL;
)";

// The triggers keep each user's total, of blobs, each counted once, and of jobs as they were
// submitted.
constexpr const char* kRest = R"(
  CREATE INDEX jobs_in_line ON jobs (state, needs, priority DESC, id) WHERE lease_id IS NULL;
  CREATE INDEX jobs_by_state ON jobs (state, end_time);
  CREATE INDEX jobs_by_owner ON jobs (owner, id);
  CREATE UNIQUE INDEX jobs_by_claim ON jobs (claim_id) WHERE claim_id IS NOT NULL;

  CREATE TABLE holds (
    job INTEGER NOT NULL,
    part TEXT NOT NULL,
    user TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    size INTEGER NOT NULL,
    time INTEGER NOT NULL,
    PRIMARY KEY (job, part, user, sha256)) WITHOUT ROWID;
  CREATE INDEX holds_by_hash ON holds (sha256, user, job);

  CREATE TABLE storage (user TEXT PRIMARY KEY, bytes INTEGER NOT NULL) WITHOUT ROWID;
  CREATE TRIGGER count_hold AFTER INSERT ON holds
    WHEN NOT EXISTS (SELECT 1 FROM holds INDEXED BY holds_by_hash
                     WHERE sha256 = NEW.sha256 AND user = NEW.user
                       AND (job != NEW.job OR part != NEW.part))
    BEGIN
      INSERT INTO storage VALUES (NEW.user, NEW.size)
        ON CONFLICT DO UPDATE SET bytes = bytes + NEW.size;
    END;
  CREATE TRIGGER discount_hold AFTER DELETE ON holds
    WHEN NOT EXISTS (SELECT 1 FROM holds WHERE sha256 = OLD.sha256 AND user = OLD.user)
    BEGIN
      UPDATE storage SET bytes = bytes - OLD.size WHERE user = OLD.user;
    END;

  CREATE TRIGGER count_job AFTER INSERT ON jobs
    BEGIN
      INSERT INTO storage VALUES (NEW.owner, NEW.submitted_bytes)
        ON CONFLICT DO UPDATE SET bytes = bytes + NEW.submitted_bytes;
    END;
  CREATE TRIGGER discount_job AFTER DELETE ON jobs
    BEGIN
      UPDATE storage SET bytes = bytes - OLD.submitted_bytes WHERE user = OLD.owner;
    END;

  CREATE TABLE tokens (
    id INTEGER PRIMARY KEY,
    secret_sha256 TEXT NOT NULL UNIQUE,
    token BLOB NOT NULL);

  CREATE TABLE drained_workers (name TEXT PRIMARY KEY) WITHOUT ROWID;
)";

// Only a blob that is listed in `released` is ever deleted, so a database that has lost its records
// takes no file with it.
constexpr const char* kFromFormat2 = R"(
  ALTER TABLE jobs ADD shared_priority INTEGER NOT NULL DEFAULT 0;
  ALTER TABLE jobs ADD kind INTEGER NOT NULL DEFAULT 0;
  ALTER TABLE jobs ADD run_name TEXT;
  ALTER TABLE jobs ADD model TEXT NOT NULL DEFAULT '';
  ALTER TABLE jobs ADD metadata TEXT NOT NULL DEFAULT '';
  ALTER TABLE jobs ADD ranks INTEGER NOT NULL DEFAULT 1;
  ALTER TABLE jobs ADD lease BLOB;
  DROP INDEX jobs_in_line;
  CREATE TABLE released (id INTEGER PRIMARY KEY AUTOINCREMENT, sha256 TEXT NOT NULL);
  CREATE TRIGGER release_blob AFTER DELETE ON holds
  WHEN NOT EXISTS (SELECT 1 FROM holds WHERE sha256 = OLD.sha256)
  BEGIN
    INSERT INTO released (sha256) VALUES (OLD.sha256);
  END;


  CREATE TABLE files (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind INTEGER NOT NULL,
    owner TEXT NOT NULL,
    purpose TEXT NOT NULL,
    upload INTEGER NOT NULL,
    expire_time INTEGER,
    record BLOB NOT NULL);
)";

void fill_from_format_2(Tables& tables, const SecretKey& key) {
  std::set<std::string> unbounded = {""};
  for (const auto& [secret_sha256, token] : tables.users.tokens()) {
    if (token.role() == v1::Token::ADMIN) unbounded.insert(token.user());
  }
  for (const JobId id : tables.jobs.ids()) {
    JobRecord record = *tables.jobs.find(id);
    if (record.damaged()) continue;
    record.set_encrypted_hub_token(key.encrypt(record.hub_token()));
    record.clear_hub_token();
    record.set_lease_start_time(to_micros(Seconds(seconds_of(timestamp_now()))));
    if (!unbounded.contains(record.job().owner())) record.mutable_job()->set_max_priority(0);
    tables.jobs.read_events(id, 0, [&](const v1::Event& event) {
      note_metrics(event, *record.mutable_job());
      return true;
    });
    tables.jobs.update(record);
    tables.jobs.describe(record.job());
  }
}

// Free pages and the log still have what was overwritten.
void erase_old_pages(Database& database) try {
  database.run_script("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)");
} catch (const Error& error) {
  spdlog::warn("Hub tokens may remain in the clear until the database is vacuumed: {}",
               error.what());
}

std::int64_t known_version(Database& database) {
  const std::int64_t version = database.integer("PRAGMA user_version").value_or(0);
  // A new database has 0.
  if (version != 0 && (version < kOldestVersion || version > kFormatVersion)) {
    fail(Code::kFailedPrecondition, "{} has format {}, and this Hone reads {} to {}",
         database.name(), version, kOldestVersion, kFormatVersion);
  }
  return version;
}

}  // namespace

// A connection that can write would discard a log that it cannot read.
bool holds_database(const fs::path& file) {
  if (size_on_disk(file) == 0) return false;
  Sqlite database(file, Sqlite::Access::kReadOnly);
  return known_version(database) > 0;
}

void upgrade_format(Sqlite& database, Tables& tables, const SecretKey& key) {
  const std::int64_t version = known_version(database);
  if (version != kFormatVersion) {
    database.transaction([&] {
      if (version == 0) {
        database.run_script(kJobs);
        database.run_script(kRest);
      }
      database.run_script(kFromFormat2);
      database.run_script(lasting_tables(kSqliteTypes));
      fill_from_format_2(tables, key);
      tables.settings.set(setting::kIdentity, random_id());
      if (version != 0) tables.settings.set(setting::kBlobs, setting::kBlobsBeside);
      database.run_script(fmt::format("PRAGMA user_version = {}", kFormatVersion));
    });
  }
  if (version == kOldestVersion) {
    erase_old_pages(database);
    spdlog::info("upgraded {} to format {}", database.name(), kFormatVersion);
  }
  database.run_script(passing_tables(kSqliteTypes));
}

void require_readable_format(Sqlite& database) {
  const std::int64_t version = known_version(database);
  if (version == 0) fail(Code::kFailedPrecondition, "{} is empty", database.name());
  // That is all that a reader misses in format 2, so a backup of that time can be audited as it is.
  if (version == 2) {
    database.run_script(
        "CREATE TEMP TABLE released (id, sha256); CREATE TEMP TABLE settings (name, value)");
  }
}

}  // namespace hone::server
