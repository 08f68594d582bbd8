#include "server/store/sqlite_store.h"

#include "common/base/error.h"
#include "server/store/sqlite_schema.h"

namespace hone::server {

SqliteStore::SqliteStore(const fs::path& folder, const SecretKey& key)
    : blob_folder_(make_durable_folder(folder / "blobs")),
      database_(folder / kDatabaseFile, Sqlite::Access::kReadWrite) {
  upgrade_format(database_, tables_, key);
}

SqliteStore::SqliteStore(const fs::path& folder)
    : blob_folder_(make_durable_folder(folder / "blobs")),
      is_read_only_(true),
      database_(folder / kDatabaseFile, Sqlite::Access::kReadOnly) {
  require_readable_format(database_);
}

std::shared_ptr<void> SqliteStore::keep_blobs() {
  const auto folder = std::make_shared<File>(File::for_reading(blob_folder_));
  folder->lock({}, File::Lock::kShared);
  return folder;
}

bool SqliteStore::keeps_blobs(Tables& /*tables*/) {
  return !File::for_reading(blob_folder_).try_lock();
}

void SqliteStore::copy_into(const fs::path& folder) {
  const std::lock_guard lock(tables_mutex_);
  database_.run("VACUUM INTO ?", (folder / kDatabaseFile).string());
}

void SqliteStore::run_read(const Body& body) {
  const std::lock_guard lock(tables_mutex_);
  if (!is_read_only_) return body(tables_);
  database_.transaction([&] { body(tables_); });
}

// Those tables are in memory.
void SqliteStore::note(const Body& body) {
  const std::lock_guard lock(tables_mutex_);
  database_.transaction([&] { body(tables_); });
}

void SqliteStore::run_write(const Body& body, const std::function<void()>& committed) {
  Write mine{body, committed};
  std::unique_lock lock(line_mutex_);
  line_.push_back(&mine);
  mine.turn.wait(lock, [&] { return mine.done || line_.front() == &mine; });
  if (!mine.done) {
    const std::vector<Write*> group(line_.begin(), line_.end());
    lock.unlock();
    commit(group);
    lock.lock();
    for (Write* write : group) {
      line_.pop_front();
      write->done = true;
      write->turn.notify_one();
    }
    if (!line_.empty()) line_.front()->turn.notify_one();
  }
  if (mine.error) std::rethrow_exception(mine.error);
}

// A write that fails is undone alone, unless it takes the whole transaction with it.
void SqliteStore::attempt(Write& write) {
  database_.run("SAVEPOINT one");
  try {
    write.body(tables_);
  } catch (...) {
    if (!database_.in_transaction()) throw;
    write.error = std::current_exception();
    database_.run("ROLLBACK TO one");
  }
  database_.run("RELEASE one");
}

void SqliteStore::commit(const std::vector<Write*>& group) noexcept {
  const std::lock_guard lock(tables_mutex_);
  try {
    const bool has_tried_disk = database_.transaction([&] {
      for (Write* write : group) attempt(*write);
    });
    if (has_tried_disk) set_obstacle("");
  } catch (const std::exception& exception) {
    const Error error = to_error(exception);
    const std::string reason = fmt::format("the server cannot record anything: {}", error.what());
    set_obstacle(reason);
    for (Write* write : group) write->error = std::make_exception_ptr(Error(error.code(), reason));
  }
  for (const Write* write : group) {
    if (!write->error) write->committed();
  }
}

}  // namespace hone::server
