#include "server/store/schema.h"

#include <spdlog/spdlog.h>

#include <set>

#include "common/base/error.h"
#include "common/base/jobs.h"
#include "common/base/text.h"
#include "hone/v1/access_service.pb.h"
#include "server/base/placement.h"
#include "server/blobs/blob_store.h"

namespace hone::server {
namespace {

constexpr std::int64_t kFormatVersion = 3;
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
  CREATE INDEX jobs_by_name ON jobs (run_name, id) WHERE run_name IS NOT NULL;
  ALTER TABLE jobs ADD metadata TEXT NOT NULL DEFAULT '';
  CREATE INDEX chat_jobs ON jobs (id) WHERE kind = 5;
  DROP INDEX jobs_in_line;
  CREATE INDEX jobs_in_line ON jobs (state, needs, owner, priority DESC, id, shared_priority)
    WHERE lease_id IS NULL;

  CREATE TABLE released (id INTEGER PRIMARY KEY AUTOINCREMENT, sha256 TEXT NOT NULL);
  CREATE TRIGGER release_blob AFTER DELETE ON holds
  WHEN NOT EXISTS (SELECT 1 FROM holds WHERE sha256 = OLD.sha256)
  BEGIN
    INSERT INTO released (sha256) VALUES (OLD.sha256);
  END;

  CREATE TABLE gpu_workers (name TEXT PRIMARY KEY) WITHOUT ROWID;

  CREATE TABLE files (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    kind INTEGER NOT NULL,
    owner TEXT NOT NULL,
    purpose TEXT NOT NULL,
    upload INTEGER NOT NULL,
    expire_time INTEGER,
    record BLOB NOT NULL);
  CREATE INDEX files_by_owner ON files (owner, id);
  CREATE INDEX files_by_upload ON files (upload) WHERE upload != 0;
  CREATE INDEX files_by_end ON files (expire_time) WHERE expire_time IS NOT NULL;
)";

void fill_from_format_2(Tables& tables, const SecretKey& key) {
  std::set<std::string> unbounded = {""};
  for (const v1::Token& token :
       tables.database.query("SELECT token FROM tokens").all<v1::Token>()) {
    if (token.role() == v1::Token::ADMIN) unbounded.insert(token.user());
  }
  for (const JobId id : tables.jobs.ids()) {
    JobRecord record = *tables.jobs.find(id);
    if (record.damaged()) continue;
    record.set_encrypted_hub_token(key.encrypt(record.hub_token()));
    record.clear_hub_token();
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
         database.path().string(), version, kOldestVersion, kFormatVersion);
  }
  return version;
}

}  // namespace

void require_database_for_blobs(const fs::path& folder) {
  const fs::path file = folder / kDatabaseFile;
  const std::size_t blobs = BlobStore(folder).list().size();
  if (blobs == 0) return;
  // A connection that can write would discard a log that it cannot read.
  if (size_on_disk(file) > 0) {
    Database database(file, Database::Access::kReadOnly);
    if (known_version(database) > 0) return;
  }
  fail(Code::kDataLoss,
       "{0} is missing or empty, but {1} holds {2}. Restore it and any {0}-wal, or a backup; to "
       "start anew, move the blobs away",
       file.string(), (folder / "blobs").string(),
       counted(static_cast<std::int64_t>(blobs), "file"));
}

void upgrade_format(Tables& tables, const SecretKey& key) {
  Database& database = tables.database;
  const std::int64_t version = known_version(database);
  if (version == kFormatVersion) return;
  database.transaction([&] {
    if (version == 0) {
      database.run_script(kJobs);
      database.run_script(kRest);
    }
    database.run_script(kFromFormat2);

    fill_from_format_2(tables, key);
    database.run_script(fmt::format("PRAGMA user_version = {}", kFormatVersion));
  });
  if (version == 0) return;
  erase_old_pages(database);
  spdlog::info("upgraded {} to format {}", database.path().string(), kFormatVersion);
}

void require_readable_format(Database& database) {
  const std::int64_t version = known_version(database);
  // That is all that a reader misses in format 2, so a backup of that time can be audited as it is.
  if (version == 2) return database.run_script("CREATE TEMP TABLE released (id, sha256)");
  if (version == 0) fail(Code::kFailedPrecondition, "{} is empty", database.path().string());
}

}  // namespace hone::server
