#include "common/base/error.h"
#include "common/base/json.h"
#include "server/admin/admin.h"
#include "server/admin/copy_blobs.h"
#include "server/blobs/folder_blobs.h"
#include "server/service/server_state.h"
#include "server/store/copy.h"
#include "server/store/sqlite_store.h"

namespace hone::server {
namespace {

// Only what `backup` has made of this very database is ever replaced. An empty one that has taken
// the place of a lost one must not wipe out its backup.
void claim_folder(const fs::path& copy, const Location& location, Store& source) {
  const auto identity =
      source.read([](Tables& tables) { return tables.settings.get(setting::kIdentity); });
  const std::string name = identity.value_or(fs::weakly_canonical(location.folder).string());
  const fs::path mark = copy / kBackupMark;
  if (!fs::exists(mark)) {
    require_new_or_empty(copy);
    return write_json(mark, {{"source", name}});
  }
  if (Fields(read_optional_json(mark), mark).require<std::string>("source") != name)
    refuse("{} is a backup of another database; choose another folder", copy.string());
}

void copy_database(Store& source, const fs::path& folder) {
  auto* local = dynamic_cast<SqliteStore*>(&source);
  if (local) local->copy_into(folder);
  SqliteStore(folder, SecretKey(folder / kSecretKeyFile)).write([&](Tables& tables) {
    if (!local) source.read([&](Tables& from) { copy_tables(from, tables); });
    tables.objects.clear();
    tables.settings.set(setting::kIdentity, random_id());
    tables.settings.set(setting::kBlobs, setting::kBlobsBeside);
  });
}

// No worker can go on under one: it would be ahead of the copy.
void end_leases(ServerState& copy) {
  for (const auto& [id, holding] : copy.fleet.holdings()) {
    copy.change([id = id](Tables& tables) { return tables.jobs.find(id); },
                [&](JobChange& change) {
                  change.interrupt(interruption(v1::Interruption::WORKER_STOPPED,
                                                "the server was restored from a backup"),
                                   copy.options.most_crashes);
                });
  }
}

}  // namespace

void require_new_or_empty(const fs::path& folder) {
  if (fs::exists(folder) && !(fs::is_directory(folder) && fs::is_empty(folder))) {
    refuse("{} is not empty; choose another folder", folder.string());
  }
}

// The new blobs come first, then the database takes the place of the old one, and last the blobs go
// that only the old one had.
BlobsCopied back_up(const Location& location, const fs::path& copy) {
  const Engines source(location);
  if (!fs::exists(copy / kBackupMark)) require_new_or_empty(copy);
  const File lock = File::for_reading(make_private_folder(copy));
  if (!lock.try_lock()) refuse("a server or another backup is using {}", copy.string());
  claim_folder(copy, location, *source.store);
  remove_temporary_folders(copy);
  const auto keeps_blobs = source.store->keep_blobs();

  const TemporaryFolder draft(copy);
  copy_database(*source.store, draft.path());
  std::vector<std::string> needed;
  BlobsCopied copied;
  {
    ServerState server({draft.path()}, {});
    end_leases(server);
    server.store.write([&](Tables& tables) {
      tables.references.drop_uploads_before(INT64_MAX);
      needed = tables.references.all_in_use();
    });
    FolderBlobs target(copy, server.store);
    copied = copy_blobs(needed, server.store, *source.blobs, server.store, target);
  }
  if (!copied.lost.empty() && fs::exists(copy / kDatabaseFile)) {
    fail(Code::kDataLoss,
         "the earlier backup is kept as it was, since these blobs are damaged or missing: {}. Mend "
         "them or "
         "delete their jobs, or back up into a new folder",
         fmt::join(copied.lost, ", "));
  }
  for (const char* ending : {"-wal", "-shm"})
    fs::remove(copy / (kDatabaseFile + std::string(ending)));
  rename_durably(draft.path() / kDatabaseFile, copy / kDatabaseFile);
  std::ranges::sort(needed);
  for (const std::string& hash : FolderBlobs::blobs_in(copy)) {
    if (!std::ranges::binary_search(needed, hash)) fs::remove(copy / "blobs" / hash);
  }
  fs::remove_all(copy / "blobs" / "partial");
  return copied;
}

}  // namespace hone::server
