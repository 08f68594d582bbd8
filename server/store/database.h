// A thin layer over SQLite.
#pragma once

#include <google/protobuf/message.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

struct sqlite3;
struct sqlite3_stmt;

namespace hone::server {

class Database;

// A running statement. Only one for each SQL text may exist at a time.
class Rows {
 public:
  Rows(const Database& database, sqlite3_stmt* statement);

  // Moves to the next row; false after the last.
  bool next();
  std::int64_t integer(int column) const;
  std::string bytes(int column) const;
  // Nothing if it is damaged.
  template <class Message>
  std::optional<Message> message(int column) const {
    Message message;
    return message.ParseFromString(bytes(column)) ? std::optional(std::move(message))
                                                  : std::nullopt;
  }

  // The messages in the first column of the rows that are left, without any that is damaged.
  template <class Message>
  std::vector<Message> all() {
    std::vector<Message> messages;
    while (next()) {
      if (auto whole = message<Message>(0)) messages.push_back(*std::move(whole));
    }
    return messages;
  }
  std::vector<std::string> all_text();
  std::vector<std::int64_t> all_integers();

 private:
  friend class Database;
  void bind(int index, std::int64_t value);
  void bind(int index, const std::string& value);
  void bind(int index, const google::protobuf::Message& value);

  const Database* database_;
  std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> statement_;
};

// One connection, whose commits are on disk when they return. For one thread at a time.
class Database {
 public:
  enum class Access { kReadWrite, kReadOnly };
  Database(std::filesystem::path path, Access access);

  const std::filesystem::path& path() const { return path_; }
  // The rows that this connection has changed so far.
  std::int64_t changes() const;
  // After some errors SQLite has rolled back by itself.
  bool in_transaction() const;

  void run_script(const std::string& sql);

  template <class... Values>
  Rows query(const std::string& sql, const Values&... values) {
    Rows rows(*this, prepared(sql));
    [[maybe_unused]] int index = 0;
    (rows.bind(++index, values), ...);
    return rows;
  }

  template <class... Values>
  void run(const std::string& sql, const Values&... values) {
    query(sql, values...).next();
  }

  // The first column of the first row, if there is a row.
  template <class... Values>
  std::optional<std::int64_t> integer(const std::string& sql, const Values&... values) {
    Rows rows = query(sql, values...);
    return rows.next() ? std::optional(rows.integer(0)) : std::nullopt;
  }

  // Commits if `body` returns, and rolls back if it throws.
  template <class Body>
  void transaction(const Body& body) {
    run("BEGIN");
    try {
      body();
      run("COMMIT");
    } catch (...) {
      roll_back();
      throw;
    }
  }

 private:
  friend class Rows;
  sqlite3_stmt* prepared(const std::string& sql);
  void roll_back();
  void check(int result) const;

  std::filesystem::path path_;
  std::shared_ptr<sqlite3> connection_;
  std::map<std::string, std::shared_ptr<sqlite3_stmt>> statements_;
};

}  // namespace hone::server
