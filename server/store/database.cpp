#include "server/store/database.h"

#include <sqlite3.h>

#include "common/base/error.h"

namespace hone::server {

Rows::Rows(const Database& database, sqlite3_stmt* statement)
    : database_(&database), statement_(statement, sqlite3_reset) {}

bool Rows::next() {
  const int result = sqlite3_step(statement_.get());
  if (result != SQLITE_ROW && result != SQLITE_DONE) database_->check(result);
  return result == SQLITE_ROW;
}

std::int64_t Rows::integer(int column) const {
  return sqlite3_column_int64(statement_.get(), column);
}

std::string Rows::bytes(int column) const {
  const auto* data = static_cast<const char*>(sqlite3_column_blob(statement_.get(), column));
  return {data, data + sqlite3_column_bytes(statement_.get(), column)};
}

std::vector<std::string> Rows::all_text() {
  std::vector<std::string> texts;
  while (next()) texts.push_back(bytes(0));
  return texts;
}

std::vector<std::int64_t> Rows::all_integers() {
  std::vector<std::int64_t> integers;
  while (next()) integers.push_back(integer(0));
  return integers;
}

void Rows::bind(int index, std::int64_t value) {
  database_->check(sqlite3_bind_int64(statement_.get(), index, value));
}

void Rows::bind(int index, const std::string& value) {
  database_->check(sqlite3_bind_text64(statement_.get(), index, value.data(), value.size(),
                                       SQLITE_TRANSIENT, SQLITE_UTF8));
}

void Rows::bind(int index, const google::protobuf::Message& value) {
  const std::string bytes = value.SerializeAsString();
  database_->check(
      sqlite3_bind_blob64(statement_.get(), index, bytes.data(), bytes.size(), SQLITE_TRANSIENT));
}

Database::Database(std::filesystem::path path, Access access) : path_(std::move(path)) {
  sqlite3* connection = nullptr;
  const int flags = access == Access::kReadOnly ? SQLITE_OPEN_READONLY
                                                : SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE;
  const int result = sqlite3_open_v2(path_.c_str(), &connection, flags, nullptr);
  connection_.reset(connection, sqlite3_close);
  check(result);
  run_script("PRAGMA busy_timeout = 10000; PRAGMA temp_store = MEMORY");
  if (access == Access::kReadOnly) return;
  // In WAL mode only FULL syncs each commit.
  run_script("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON");
}

std::int64_t Database::changes() const { return sqlite3_total_changes64(connection_.get()); }

bool Database::in_transaction() const { return sqlite3_get_autocommit(connection_.get()) == 0; }

void Database::run_script(const std::string& sql) {
  check(sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr));
}

sqlite3_stmt* Database::prepared(const std::string& sql) {
  std::shared_ptr<sqlite3_stmt>& cached = statements_[sql];
  if (!cached) {
    sqlite3_stmt* statement = nullptr;
    check(sqlite3_prepare_v2(connection_.get(), sql.c_str(), -1, &statement, nullptr));
    cached.reset(statement, sqlite3_finalize);
  }
  return cached.get();
}

void Database::roll_back() {
  if (in_transaction()) sqlite3_exec(connection_.get(), "ROLLBACK", nullptr, nullptr, nullptr);
}

void Database::check(int result) const {
  if (result == SQLITE_OK) return;
  Code code = result == SQLITE_FULL ? Code::kResourceExhausted : Code::kInternal;
  // A quota or a limit on the size of files is an I/O error to SQLite.
  if (result == SQLITE_IOERR &&
      code_of_errno(sqlite3_system_errno(connection_.get())) == Code::kResourceExhausted) {
    code = Code::kResourceExhausted;
  }
  fail(code, "{}: {}{}", path_.string(), sqlite3_errmsg(connection_.get()),
       result == SQLITE_CORRUPT
           ? "; stop the server, and restore a backup or rebuild the file with sqlite3's .recover"
           : "");
}

}  // namespace hone::server
