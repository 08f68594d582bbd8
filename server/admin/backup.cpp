#include "common/base/error.h"
#include "common/base/hash.h"
#include "server/admin/admin.h"
#include "server/service/server_state.h"
#include "server/store/schema.h"

namespace hone::server {
namespace {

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

fs::path find_database(const fs::path& data_folder) {
  if (fs::is_directory(data_folder / "blobs")) require_database_for_blobs(data_folder);
  fs::path database = data_folder / kDatabaseFile;
  if (!fs::exists(database))
    refuse("{} is not a server's data folder; see --data_dir", data_folder.string());
  return database;
}

void back_up(const fs::path& data_folder, const fs::path& copy) {
  Database original(find_database(data_folder), Database::Access::kReadOnly);
  require_new_or_empty(copy);
  const BlobStore blobs(data_folder);
  const File keeps_blobs = blobs.open_root();
  keeps_blobs.lock({}, File::Lock::kShared);

  // Without its database, a copy that was cut short cannot be taken for a whole one.
  const TemporaryFolder draft(make_private_folder(copy));
  original.run("VACUUM INTO ?", (draft.path() / kDatabaseFile).string());
  std::vector<std::string> damaged;
  {
    ServerState server(draft.path(), {});
    end_leases(server);
    server.store.write([](Tables& tables) { tables.references.drop_uploads_before(INT64_MAX); });
    for (const std::string& hash :
         server.store.read([](Tables& tables) { return tables.references.all_in_use(); })) {
      const fs::path target = server.blobs.path_of(hash);
      if (blobs.size_of(hash)) fs::copy_file(blobs.path_of(hash), target);
      if (fs::exists(target) && sha256_of_file(target) == hash) {
        File::for_reading(target).sync();
      } else {
        damaged.push_back(hash);
      }
    }
  }
  rename_durably(draft.path() / "blobs", copy / "blobs");
  rename_durably(draft.path() / kDatabaseFile, copy / kDatabaseFile);
  if (damaged.empty()) return;
  fail(Code::kDataLoss, "the backup is made, but these blobs are damaged or missing in it: {}",
       fmt::join(damaged, ", "));
}

}  // namespace hone::server
