#pragma once

#include <filesystem>
#include <unordered_map>

#include "server/sql/database.h"

struct sqlite3;
struct sqlite3_stmt;

namespace hone::server {

// Its commits are on disk when they return.
class Sqlite final : public Database {
 public:
  enum class Access { kReadWrite, kReadOnly };

  Sqlite(std::filesystem::path path, Access access);

  std::string name() const override { return path_.string(); }
  Rows select(const std::string& sql, std::span<const Value> values) override;
  void execute(const std::string& sql, std::span<const Value> values) override;
  void run_script(const std::string& sql) override;
  std::string indexed_by(const std::string& index) const override {
    return index.empty() ? " NOT INDEXED" : " INDEXED BY " + index;
  }
  std::int64_t last_id(const std::string& table) override;
  void set_last_id(const std::string& table, std::int64_t id) override;
  std::int64_t size_bytes() override;
  std::vector<std::string> find_damage() override;

  // Commits if `body` returns, and rolls back if it throws. Returns whether it changed the file.
  bool transaction(const std::function<void()>& body);
  // After some errors SQLite has rolled back by itself.
  bool in_transaction() const;

 private:
  class Statement;

  sqlite3_stmt* prepared(const std::string& sql);
  void check(int result) const;

  std::filesystem::path path_;
  std::shared_ptr<sqlite3> connection_;
  std::unordered_map<std::string, std::shared_ptr<sqlite3_stmt>> statements_;
};

}  // namespace hone::server
