#include "server/store/store.h"

#include "common/base/error.h"
#include "server/store/schema.h"

namespace hone::server {

Store::Store(const std::filesystem::path& file, const SecretKey& key)
    : tables_{{file, Database::Access::kReadWrite}} {
  upgrade_format(tables_, key);
}

void Store::write(const std::function<void(Tables&)>& body,
                  const std::function<void()>& committed) {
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
void Store::attempt(Write& write) {
  Database& database = tables_.database;
  database.run("SAVEPOINT one");
  try {
    write.body(tables_);
  } catch (...) {
    if (!database.in_transaction()) throw;
    write.error = std::current_exception();
    database.run("ROLLBACK TO one");
  }
  database.run("RELEASE one");
}

void Store::commit(const std::vector<Write*>& group) noexcept {
  const std::lock_guard lock(tables_mutex_);
  const std::int64_t changes_before = tables_.database.changes();
  std::string obstacle;
  try {
    tables_.database.transaction([&] {
      for (Write* write : group) attempt(*write);
    });
  } catch (const std::exception& exception) {
    const Error error = to_error(exception);
    obstacle = fmt::format("the server cannot record anything: {}", error.what());
    for (Write* write : group)
      write->error = std::make_exception_ptr(Error(error.code(), obstacle));
  }
  for (const Write* write : group) {
    if (!write->error) write->committed();
  }
  // A commit that changed nothing has not tried the disk.
  if (obstacle.empty() && tables_.database.changes() == changes_before) return;
  const std::lock_guard line_lock(line_mutex_);
  obstacle_ = obstacle;
}

std::string Store::obstacle() {
  const std::lock_guard lock(line_mutex_);
  return obstacle_;
}

}  // namespace hone::server
