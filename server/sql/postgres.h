#pragma once

#include <set>
#include <unordered_map>

#include "common/base/error.h"
#include "server/sql/database.h"

struct pg_conn;
struct pg_result;

namespace hone::server {

// A transaction has lost a race with another or has waited long for its lock, and may well pass if
// it runs again.
struct Conflict : Error {
  using Error::Error;
};

// Statements without a result travel with the next query or the commit, so a transaction takes few
// round trips. Whatever keeps the database from answering is Code::kUnavailable.
class Postgres final : public Database {
 public:
  enum class Mode {
    // It sees one moment.
    kRead,
    // Each statement sees what is committed by then.
    kWrite,
    // The same, and a crash of the database may undo it.
    kWriteUnsynced,
  };

  // With `patience`, a database that is silent for so long amid a query counts as away.
  explicit Postgres(const std::string& url, std::optional<std::chrono::seconds> patience = {});

  std::string name() const override { return name_; }
  Rows select(const std::string& sql, std::span<const Value> values) override;
  void execute(const std::string& sql, std::span<const Value> values) override;
  void run_script(const std::string& sql) override;
  bool writes_beside_others() const override { return mode_ != Mode::kRead; }
  void lock(const std::string& name) override;
  std::int64_t last_id(const std::string& table) override;
  void set_last_id(const std::string& table, std::int64_t id) override;
  std::int64_t size_bytes() override;

  // Commits if `body` returns, and rolls back if it throws.
  void transaction(Mode mode, const std::function<void()>& body);

  // Those of other servers, which may hold locks. Not within a transaction.
  void end_stalled_sessions();

  // False once the other end has closed it.
  bool is_open();
  // It is readable when a notification may have come.
  int socket() const;
  // The payloads of those that other connections have sent. Throws if the connection is lost.
  std::vector<std::string> take_notifications();

 private:
  using Result = std::unique_ptr<pg_result, void (*)(pg_result*)>;

  const std::string& prepared(const std::string& sql, std::span<const Value> values);
  void send(const std::string& sql, std::span<const Value> values);
  void await_result();
  // Waits for all that has been sent. Returns the last result, or throws the first error.
  Result finish_sent();
  void roll_back() noexcept;
  [[noreturn]] void fail_with(const pg_result* result) const;

  std::string name_;
  std::optional<std::chrono::seconds> patience_;
  std::unique_ptr<pg_conn, void (*)(pg_conn*)> connection_;
  // Their names, by their SQL.
  std::unordered_map<std::string, std::string> statements_;
  std::int64_t statements_named_ = 0;
  // For each result that is awaited: the SQL that it prepares, or nothing.
  std::vector<std::string> sent_;
  Mode mode_ = Mode::kRead;
  std::set<std::string> locked_;
};

}  // namespace hone::server
