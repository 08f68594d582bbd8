#include "common/base/error.h"
#include "server/admin/admin.h"
#include "server/admin/copy_blobs.h"
#include "server/blobs/folder_blobs.h"
#include "server/store/copy.h"
#include "server/store/sqlite_store.h"

namespace hone::server {
namespace {

void encrypt_again(Tables& tables, const SecretKey& before, const SecretKey& after) {
  for (const JobId id : tables.jobs.ids()) {
    JobRecord record = *tables.jobs.find(id);
    const std::string token = before.decrypt(record.encrypted_hub_token()).value_or("");
    if (token.empty()) continue;
    record.set_encrypted_hub_token(after.encrypt(token));
    tables.jobs.update(record);
  }
}

// Returns false if this very database has been migrated already. Until the end, no server starts.
bool begin_migration(Store& target, const std::string& fingerprint) {
  bool is_done = false;
  target.write([&](Tables& tables) {
    is_done = tables.settings.get(setting::kMigration) == fingerprint;
    if (is_done) return;
    if (!is_empty(tables))
      fail(Code::kFailedPrecondition,
           "{} holds other jobs, files or tokens; migrate into a new database",
           tables.database.name());
    if (tables.fleet.has_other_key("", tables.database.now() - Seconds(10)))
      fail(Code::kFailedPrecondition, "a server is using {}; stop it first",
           tables.database.name());
    tables.settings.set(setting::kMigration, setting::kUnfinished);
  });
  return !is_done;
}

}  // namespace

BlobsCopied migrate(const Location& location, const std::optional<fs::path>& key_file) {
  const fs::path& folder = location.folder;
  if (location.database.empty() || location.blob_store.empty())
    refuse("migrate needs both --database and --blob_store");
  require_data_folder(folder);
  const File lock = File::for_reading(folder);
  if (!lock.try_lock()) refuse("a server is using {}; stop it first", folder.string());
  if (SqliteStore(folder)
          .read([](Tables& tables) { return tables.settings.get(setting::kBlobs); })
          .value_or(setting::kBlobsBeside) != setting::kBlobsBeside)
    refuse(
        "the files of {} are in a bucket; make a backup with that --blob_store, and migrate the "
        "backup",
        folder.string());
  const Engines original(Location{folder});

  // An earlier format is upgraded in a copy.
  const TemporaryFolder draft;
  dynamic_cast<SqliteStore&>(*original.store).copy_into(draft.path());
  const std::string fingerprint = sha256_of_file(draft.path() / kDatabaseFile);
  const SecretKey key(key_file.value_or(folder / kSecretKeyFile));
  SqliteStore source(draft.path(), key);
  if (key_file && fs::exists(folder / kSecretKeyFile))
    source.write(
        [&](Tables& tables) { encrypt_again(tables, SecretKey(folder / kSecretKeyFile), key); });

  if (const auto ids = source.read(jobs_with_long_keys); !ids.empty()) {
    refuse(
        "the request id, the name or the labels of these jobs are too long for PostgreSQL; delete "
        "them first: {}",
        fmt::join(ids, ", "));
  }

  // Once it has ended, a repeat brings the files that were damaged then, and are still wanted.
  const Engines target(location, key);
  const bool has_begun = begin_migration(*target.store, fingerprint);
  const auto known = source.read([](Tables& tables) { return tables.references.all_known(); });
  BlobsCopied copied = copy_blobs(known, has_begun ? source : *target.store, *original.blobs,
                                  *target.store, *target.blobs);
  const auto in_use = source.read([](Tables& tables) { return tables.references.all_in_use(); });
  std::erase_if(copied.lost,
                [&](const std::string& hash) { return std::ranges::count(in_use, hash) == 0; });
  if (!has_begun) return copied;

  target.store->write([&](Tables& tables) {
    if (tables.settings.get(setting::kMigration) != setting::kUnfinished || !is_empty(tables))
      fail(Code::kFailedPrecondition, "something else has written to {} meanwhile",
           tables.database.name());
    source.read([&](Tables& from) { copy_tables(from, tables); });
    tables.objects.release_unreferenced();
    tables.settings.set(setting::kMigration, fingerprint);
  });
  return copied;
}

}  // namespace hone::server
