#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>

#include "server/base/secret_key.h"
#include "server/store/blob_references.h"
#include "server/store/file_table.h"

namespace hone::server {

inline constexpr const char* kDatabaseFile = "hone.db";

struct Tables {
  Database database;
  JobTable jobs{database};
  FileTable files{database};
  BlobReferences references{database};
};

// The database, for many threads. Writes that arrive while one is being synced share the next
// commit, so a slow disk bounds how long a write takes and not how many there can be.
class Store {
 public:
  // Creates or upgrades the file.
  Store(const std::filesystem::path& file, const SecretKey& key);

  // `body` sees only what is on disk, and no write in between.
  template <class Body>
  auto read(const Body& body) {
    const std::lock_guard lock(tables_mutex_);
    return body(tables_);
  }

  // All that `body` did is on disk when this returns, and none of it if this throws. `committed`
  // runs in between, in the order of the commits. Either may run on another thread, and neither may
  // call the store.
  void write(
      const std::function<void(Tables&)>& body, const std::function<void()>& committed = [] {});

  // Why the disk takes no commit at present; empty if it does.
  std::string obstacle();

 private:
  struct Write {
    const std::function<void(Tables&)>& body;
    const std::function<void()>& committed;
    std::exception_ptr error;
    bool done = false;
    std::condition_variable turn;
  };

  void commit(const std::vector<Write*>& group) noexcept;
  void attempt(Write& write);

  std::mutex tables_mutex_;
  Tables tables_;

  std::mutex line_mutex_;
  // The first commits for all that are behind it at that moment.
  std::deque<Write*> line_;
  std::string obstacle_;
};

}  // namespace hone::server
