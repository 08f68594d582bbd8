#pragma once

#include <condition_variable>
#include <deque>

#include "common/base/files.h"
#include "server/base/secret_key.h"
#include "server/sql/sqlite.h"
#include "server/store/store.h"

namespace hone::server {

inline constexpr const char* kDatabaseFile = "hone.db";

// The store of a data folder, with one writer. Writes that arrive while one is being synced share
// the next commit, so a slow disk bounds how long a write takes and not how many there can be.
class SqliteStore final : public Store {
 public:
  // Creates or upgrades the file.
  SqliteStore(const fs::path& folder, const SecretKey& key);
  // Only to read, beside a server too.
  explicit SqliteStore(const fs::path& folder);

  void note(const Body& body) override;
  bool is_shared() const override { return false; }
  std::shared_ptr<void> keep_blobs() override;
  bool keeps_blobs(Tables& tables) override;

  // Writes the database as it is at one moment into another folder, in whatever format it has.
  void copy_into(const fs::path& folder);

 private:
  struct Write {
    const Body& body;
    const std::function<void()>& committed;
    std::exception_ptr error;
    bool done = false;
    std::condition_variable turn;
  };

  void run_read(const Body& body) override;
  void run_write(const Body& body, const std::function<void()>& committed) override;
  void commit(const std::vector<Write*>& group) noexcept;
  void attempt(Write& write);

  // The lock on it keeps the blobs.
  fs::path blob_folder_;
  bool is_read_only_ = false;
  std::mutex tables_mutex_;
  Sqlite database_;
  Tables tables_{database_, damaged};
  std::mutex line_mutex_;
  // The first commits for all that are behind it at that moment.
  std::deque<Write*> line_;
};

}  // namespace hone::server
