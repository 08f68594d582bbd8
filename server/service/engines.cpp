#include "server/service/engines.h"

#include "common/base/error.h"
#include "common/base/text.h"
#include "server/blobs/folder_blobs.h"
#include "server/store/copy.h"
#include "server/store/postgres_store.h"
#include "server/store/sqlite_schema.h"
#include "server/store/sqlite_store.h"

namespace hone::server {
namespace {

std::unique_ptr<Blobs> open_blobs(const Location& location, Store& store) {
  if (location.blob_store.empty()) return std::make_unique<FolderBlobs>(location.folder, store);
  return std::make_unique<BucketBlobs>(location.blob_store, location.folder, store,
                                       location.signed_urls);
}

// A server with other blobs would take every file for lost, and send jobs back to their start.
void require_own_blobs(const std::string& recorded, Store& store, Blobs& blobs) {
  if (recorded == blobs.identity(false)) return;
  const std::string database = store.read([](Tables& tables) { return tables.database.name(); });
  fail(Code::kFailedPrecondition, "the files of {} are not in {}: {}", database, blobs.name(),
       recorded == setting::kBlobsBeside
           ? "they lie beside it, and `hone-server migrate` moves both"
           : "give it the --blob_store that it began with. Without one, a database has one server "
             "and that one's --data_dir");
}

}  // namespace

void check_location(const Location& location) {
  const fs::path file = location.folder / kDatabaseFile;
  if (!location.database.empty()) {
    if (!location.blob_store.empty() || !fs::exists(file)) return;
    fail(Code::kFailedPrecondition,
         "{} has a database of its own; `hone-server migrate` moves that, or choose another "
         "--data_dir",
         location.folder.string());
  }
  const auto blobs = std::ssize(FolderBlobs::blobs_in(location.folder));
  if (blobs == 0 || holds_database(file)) return;
  fail(Code::kDataLoss,
       "{0} is missing or empty, but {1} holds {2}. Restore it and any {0}-wal, or a backup; to "
       "start anew, move the blobs away",
       file.string(), (location.folder / "blobs").string(), counted(blobs, "file"));
}

void require_data_folder(const fs::path& folder) {
  check_location({folder});
  if (!fs::exists(folder / kDatabaseFile))
    refuse("{} is not a server's data folder; see --data_dir", folder.string());
}

Engines::Engines(const Location& location, const SecretKey& key) {
  if (location.database.empty()) {
    store = std::make_unique<SqliteStore>(location.folder, key);
  } else {
    store =
        std::make_unique<PostgresStore>(location.database, location.database_connections, false);
  }
  blobs = open_blobs(location, *store);
  const auto find = [](Tables& tables) { return tables.settings.get(setting::kBlobs); };
  std::optional<std::string> recorded = store->read(find);
  if (!recorded) {
    // Two databases would delete each other's files in one folder.
    if (store->is_shared() && location.blob_store.empty() && !blobs->list().empty())
      fail(Code::kFailedPrecondition, "{} holds the files of another database", blobs->name());
    store->write([&](Tables& tables) {
      recorded = find(tables);
      if (!recorded) tables.settings.set(setting::kBlobs, recorded.emplace(blobs->identity(true)));
    });
  }
  require_own_blobs(*recorded, *store, *blobs);
}

Engines::Engines(const Location& location) {
  if (location.database.empty()) {
    require_data_folder(location.folder);
    store = std::make_unique<SqliteStore>(location.folder);
  } else {
    store = std::make_unique<PostgresStore>(location.database, location.database_connections, true);
  }
  blobs = open_blobs(location, *store);
  const auto recorded =
      store->read([](Tables& tables) { return tables.settings.get(setting::kBlobs); });
  require_own_blobs(recorded.value_or(setting::kBlobsBeside), *store, *blobs);
}

}  // namespace hone::server
