// One connection to an SQL database. Statements are written in what SQLite and PostgreSQL have in
// common, with SQLite's `?` and `?1`. Every number is a 64-bit integer.
#pragma once

#include <google/protobuf/message.h>

#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace hone::server {

using Seconds = std::chrono::duration<double>;

// Times and durations are stored in microseconds.
inline std::int64_t to_micros(Seconds time) { return std::llround(time.count() * 1e6); }
inline Seconds from_micros(std::int64_t micros) { return std::chrono::microseconds(micros); }

// For a LIMIT, of a number that is negative for none.
inline std::int64_t sql_limit(std::int64_t limit) { return limit < 0 ? INT64_MAX : limit; }

struct Bytes {
  std::string data;
};
// The first is NULL.
using Value = std::variant<std::monostate, std::int64_t, std::string, Bytes>;

inline Value to_value(std::int64_t number) { return number; }
inline Value to_value(const std::string& text) { return text; }
inline Value to_value(const Bytes& bytes) { return bytes; }
inline Value to_value(const google::protobuf::Message& message) {
  return Bytes{message.SerializeAsString()};
}
template <class T>
Value to_value(const std::optional<T>& maybe) {
  return maybe ? to_value(*maybe) : Value();
}

// The result of a query. Only one for each SQL text may exist at a time.
class Rows {
 public:
  struct Cursor {
    virtual ~Cursor() = default;
    virtual bool next() = 0;
    virtual Value value(int column) const = 0;
  };

  explicit Rows(std::unique_ptr<Cursor> cursor) : cursor_(std::move(cursor)) {}

  // Moves to the next row; false after the last.
  bool next() { return cursor_->next(); }
  Value value(int column) const { return cursor_->value(column); }
  // NULL gives nothing, 0 and no bytes.
  std::optional<std::int64_t> optional_integer(int column) const;
  std::int64_t integer(int column) const { return optional_integer(column).value_or(0); }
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
  std::unique_ptr<Cursor> cursor_;
};

// For one thread at a time.
class Database {
 public:
  virtual ~Database() = default;

  // For messages. It holds no password.
  virtual std::string name() const = 0;

  virtual Rows select(const std::string& sql, std::span<const Value> values) = 0;
  // It may only be queued, and then fails a later query or the commit.
  virtual void execute(const std::string& sql, std::span<const Value> values) = 0;
  virtual void run_script(const std::string& sql) = 0;

  template <class... Values>
  Rows query(const std::string& sql, const Values&... values) {
    return select(sql, std::array<Value, sizeof...(values)>{to_value(values)...});
  }

  template <class... Values>
  void run(const std::string& sql, const Values&... values) {
    execute(sql, std::array<Value, sizeof...(values)>{to_value(values)...});
  }

  // The first column of the first row, if there is one and it is not NULL.
  template <class... Values>
  std::optional<std::int64_t> integer(const std::string& sql, const Values&... values) {
    Rows rows = query(sql, values...);
    return rows.next() ? rows.optional_integer(0) : std::nullopt;
  }

  template <class... Values>
  std::optional<std::string> text(const std::string& sql, const Values&... values) {
    Rows rows = query(sql, values...);
    return rows.next() ? std::optional(rows.bytes(0)) : std::nullopt;
  }

  // The database's own clock, which statements read as `now_micros()`. It may count from any
  // moment.
  Seconds now() { return from_micros(integer("SELECT now_micros()").value_or(0)); }

  // Whether other transactions may write while this one does. The next two do nothing otherwise.
  virtual bool writes_beside_others() const { return false; }
  // Waits for the transactions that have locked that name, and keeps later ones waiting.
  virtual void lock(const std::string& /*name*/) {}
  // Closes a SELECT, so that its rows stay as they are until the commit.
  std::string for_update(bool skips_locked = false) const;

  // Follows a table's name, for a planner that has no statistics. An empty name is the order of
  // ids.
  virtual std::string indexed_by(const std::string& /*index*/) const { return ""; }

  // The highest `id` that the table has ever given out.
  virtual std::int64_t last_id(const std::string& table) = 0;
  virtual void set_last_id(const std::string& table, std::int64_t id) = 0;

  virtual std::int64_t size_bytes() = 0;
  // What the engine finds wrong with its own pages.
  virtual std::vector<std::string> find_damage() { return {}; }
};

}  // namespace hone::server
