#include "server/sql/sqlite.h"

#include <sqlite3.h>

#include "common/base/error.h"
#include "common/base/files.h"

namespace hone::server {

class Sqlite::Statement final : public Rows::Cursor {
 public:
  Statement(Sqlite& database, const std::string& sql, std::span<const Value> values)
      : database_(database), statement_(database.prepared(sql), sqlite3_reset) {
    for (int index = 0; const Value& value : values) database_.check(bind(++index, value));
  }

  bool next() override {
    const int result = sqlite3_step(statement_.get());
    if (result != SQLITE_ROW && result != SQLITE_DONE) database_.check(result);
    return result == SQLITE_ROW;
  }

  Value value(int column) const override {
    sqlite3_stmt* row = statement_.get();
    const int type = sqlite3_column_type(row, column);
    if (type == SQLITE_NULL) return {};
    if (type == SQLITE_INTEGER) return std::int64_t{sqlite3_column_int64(row, column)};
    const auto* start = static_cast<const char*>(sqlite3_column_blob(row, column));
    std::string bytes(start, start + sqlite3_column_bytes(row, column));
    if (type == SQLITE_BLOB) return Bytes{std::move(bytes)};
    return bytes;
  }

 private:
  int bind(int index, const Value& value) {
    sqlite3_stmt* to = statement_.get();
    if (const auto* number = std::get_if<std::int64_t>(&value))
      return sqlite3_bind_int64(to, index, *number);
    if (const auto* text = std::get_if<std::string>(&value)) {
      return sqlite3_bind_text64(to, index, text->data(), text->size(), SQLITE_TRANSIENT,
                                 SQLITE_UTF8);
    }
    if (const auto* blob = std::get_if<Bytes>(&value))
      return sqlite3_bind_blob64(to, index, blob->data.data(), blob->data.size(), SQLITE_TRANSIENT);
    return sqlite3_bind_null(to, index);
  }

  Sqlite& database_;
  std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> statement_;
};

Sqlite::Sqlite(std::filesystem::path path, Access access) : path_(std::move(path)) {
  sqlite3* connection = nullptr;
  const int flags = access == Access::kReadOnly ? SQLITE_OPEN_READONLY
                                                : SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE;
  const int result = sqlite3_open_v2(path_.c_str(), &connection, flags, nullptr);
  connection_.reset(connection, sqlite3_close);
  check(result);
  const auto now_micros = [](sqlite3_context* call, int, sqlite3_value**) {
    sqlite3_result_int64(call, to_micros(std::chrono::steady_clock::now().time_since_epoch()));
  };
  check(sqlite3_create_function(connection, "now_micros", 0, SQLITE_UTF8, nullptr, now_micros,
                                nullptr, nullptr));
  run_script("PRAGMA busy_timeout = 10000; PRAGMA temp_store = MEMORY");
  if (access == Access::kReadOnly) return;
  // In WAL mode only FULL syncs each commit.
  run_script("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON");
}

Rows Sqlite::select(const std::string& sql, std::span<const Value> values) {
  return Rows(std::make_unique<Statement>(*this, sql, values));
}

void Sqlite::execute(const std::string& sql, std::span<const Value> values) {
  Statement(*this, sql, values).next();
}

void Sqlite::run_script(const std::string& sql) {
  check(sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr));
}

std::int64_t Sqlite::last_id(const std::string& table) {
  return integer("SELECT seq FROM sqlite_sequence WHERE name = ?", table).value_or(0);
}

void Sqlite::set_last_id(const std::string& table, std::int64_t id) {
  run("DELETE FROM sqlite_sequence WHERE name = ?", table);
  run("INSERT INTO sqlite_sequence VALUES (?, ?)", table, id);
}

std::int64_t Sqlite::size_bytes() { return size_on_disk(path_) + size_on_disk(name() + "-wal"); }

std::vector<std::string> Sqlite::find_damage() {
  return query("SELECT * FROM pragma_integrity_check WHERE integrity_check != 'ok'").all_text();
}

bool Sqlite::transaction(const std::function<void()>& body) {
  sqlite3* connection = connection_.get();
  const std::int64_t changes_before = sqlite3_total_changes64(connection);
  run("BEGIN");
  try {
    body();
    const bool has_changed = sqlite3_total_changes64(connection) != changes_before &&
                             sqlite3_txn_state(connection, "main") == SQLITE_TXN_WRITE;
    run("COMMIT");
    return has_changed;
  } catch (...) {
    if (in_transaction()) sqlite3_exec(connection, "ROLLBACK", nullptr, nullptr, nullptr);
    throw;
  }
}

bool Sqlite::in_transaction() const { return sqlite3_get_autocommit(connection_.get()) == 0; }

sqlite3_stmt* Sqlite::prepared(const std::string& sql) {
  std::shared_ptr<sqlite3_stmt>& cached = statements_[sql];
  if (!cached) {
    sqlite3_stmt* statement = nullptr;
    check(sqlite3_prepare_v2(connection_.get(), sql.c_str(), -1, &statement, nullptr));
    cached.reset(statement, sqlite3_finalize);
  }
  return cached.get();
}

void Sqlite::check(int result) const {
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
