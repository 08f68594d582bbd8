#include "server/sql/postgres.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <endian.h>
#include <fmt/ranges.h>
#include <libpq-fe.h>
#include <poll.h>
#include <sys/socket.h>

#include <map>
#include <regex>

#include "common/base/text.h"

namespace hone::server {
namespace {

// PostgreSQL's numbers for its types.
constexpr Oid kBoolean = 16;
constexpr Oid kBytea = 17;
constexpr Oid kBigint = 20;
constexpr Oid kInteger = 23;
constexpr Oid kText = 25;

// Every statement has an index that serves it, and its plan must not depend on a table's size at
// the moment of planning. A server that freezes or vanishes amid a transaction must not keep its
// locks.
constexpr const char* kSessionSettings = R"(
  SET plan_cache_mode = force_generic_plan;
  SET enable_seqscan = off;
  SET enable_bitmapscan = off;
  SET jit = off;
  SET max_parallel_workers_per_gather = 0;
  SET idle_in_transaction_session_timeout = '10s';
  SET lock_timeout = '3s';
  SET tcp_keepalives_idle = 5;
  SET tcp_keepalives_interval = 2;
  SET tcp_user_timeout = 10000;
  SELECT set_config('synchronous_commit', 'on', false)
    WHERE current_setting('synchronous_commit') = 'off';
)";

// libpq's own complaints quote what they cannot parse, and it would take a part of a password with
// a bare `@` or `/` for the host.
std::string describe_url(const std::string& url) {
  static const std::regex kShape("postgres(ql)?://([^@/?]*@)?[^@]*");
  const std::unique_ptr<PQconninfoOption, void (*)(PQconninfoOption*)> options(
      url.size() < 4096 && std::regex_match(url, kShape) ? PQconninfoParse(url.c_str(), nullptr)
                                                         : nullptr,
      PQconninfoFree);
  if (!options) {
    refuse(
        "--database is not like postgresql://USER:PASSWORD@HOST:PORT/NAME?PARAMETER=VALUE with "
        "libpq's parameters; in a password, write @ as %40, / as %2F, ? as %3F and % as %25");
  }
  std::map<std::string, std::string> given;
  for (const PQconninfoOption* option = options.get(); option->keyword; ++option)
    given[option->keyword] = option->val ? option->val : "";
  return fmt::format("postgresql://{}{}{}/{}", given["host"], given["port"].empty() ? "" : ":",
                     given["port"], given["dbname"]);
}

// The URL may overrule each of these.
pg_conn* connect_to(const std::string& url) {
  const std::array keys = {"fallback_application_name",
                           "connect_timeout",
                           "tcp_user_timeout",
                           "keepalives_idle",
                           "keepalives_interval",
                           "target_session_attrs",
                           "client_encoding",
                           "dbname",
                           static_cast<const char*>(nullptr)};
  const std::array values = {"hone-server", "5",          "10000", "5",
                             "2",           "read-write", "UTF8",  url.c_str()};
  return PQconnectdbParams(keys.data(), values.data(), /*expand_dbname=*/1);
}

// From SQLite's `?` and `?1`.
std::string with_dollars(const std::string& sql) {
  std::string translated;
  for (std::size_t at = 0, count = 0; at < sql.size(); ++at) {
    translated += sql[at] == '?' ? '$' : sql[at];
    if (sql[at] == '?' && !absl::ascii_isdigit(sql[at + 1])) translated += std::to_string(++count);
  }
  return translated;
}

// PostgreSQL's text cannot hold a NUL.
constexpr absl::string_view kNul("\0", 1);

std::string to_wire(const Value& value) {
  if (const auto* text = std::get_if<std::string>(&value))
    return absl::StrReplaceAll(*text, {{kNul, "\1\2"}, {"\1", "\1\1"}});
  if (const auto* blob = std::get_if<Bytes>(&value)) return blob->data;
  const auto* number = std::get_if<std::int64_t>(&value);
  const std::uint64_t big_endian = htobe64(number ? *number : 0);
  return {reinterpret_cast<const char*>(&big_endian), sizeof big_endian};
}

Value from_wire(Oid type, std::string bytes) {
  if (type == kBytea) return Bytes{std::move(bytes)};
  if (type == kText) return absl::StrReplaceAll(bytes, {{"\1\2", kNul}, {"\1\1", "\1"}});
  if (type != kBigint && type != kInteger && type != kBoolean)
    fail(Code::kInternal, "a query gave a value of the type {}", type);
  std::uint64_t number = (bytes.front() & 0x80) != 0 ? UINT64_MAX : 0;
  for (const unsigned char byte : bytes) number = number << 8 | byte;
  return static_cast<std::int64_t>(number);
}

class ResultCursor final : public Rows::Cursor {
 public:
  explicit ResultCursor(std::shared_ptr<PGresult> result) : result_(std::move(result)) {}

  bool next() override { return ++row_ < PQntuples(result_.get()); }

  Value value(int column) const override {
    const PGresult* all = result_.get();
    if (PQgetisnull(all, row_, column) != 0) return {};
    return from_wire(PQftype(all, column),
                     std::string(PQgetvalue(all, row_, column), PQgetlength(all, row_, column)));
  }

 private:
  std::shared_ptr<PGresult> result_;
  int row_ = -1;
};

}  // namespace

Postgres::Postgres(const std::string& url, std::optional<std::chrono::seconds> patience)
    : name_(describe_url(url)), patience_(patience), connection_(connect_to(url), PQfinish) {
  if (PQstatus(connection_.get()) != CONNECTION_OK) fail_with(nullptr);
  PQsetNoticeProcessor(connection_.get(), [](void*, const char*) {}, nullptr);
  run_script(kSessionSettings);
}

const std::string& Postgres::prepared(const std::string& sql, std::span<const Value> values) {
  if (const auto known = statements_.find(sql); known != statements_.end()) return known->second;
  constexpr std::array<Oid, std::variant_size_v<Value>> kTypes = {0, kBigint, kText, kBytea};
  std::vector<Oid> types;
  for (const Value& value : values) types.push_back(kTypes.at(value.index()));
  const std::string name = std::to_string(++statements_named_);
  if (PQsendPrepare(connection_.get(), name.c_str(), with_dollars(sql).c_str(),
                    static_cast<int>(types.size()), types.data()) != 1)
    fail_with(nullptr);
  sent_.push_back(sql);
  return statements_[sql] = name;
}

void Postgres::send(const std::string& sql, std::span<const Value> values) {
  const std::string& name = prepared(sql, values);
  std::vector<std::string> encoded;
  encoded.reserve(values.size());
  std::vector<const char*> starts;
  std::vector<int> sizes;
  for (const Value& value : values) {
    const std::string& bytes = encoded.emplace_back(to_wire(value));
    starts.push_back(std::holds_alternative<std::monostate>(value) ? nullptr : bytes.data());
    sizes.push_back(static_cast<int>(bytes.size()));
  }
  constexpr int kBinary = 1;
  const std::vector<int> formats(values.size(), kBinary);
  if (PQsendQueryPrepared(connection_.get(), name.c_str(), static_cast<int>(values.size()),
                          starts.data(), sizes.data(), formats.data(), kBinary) != 1)
    fail_with(nullptr);
  sent_.emplace_back();
}

// TCP notices a host that is gone, but not a database that hangs.
void Postgres::await_result() {
  pollfd watched{socket(), POLLIN, 0};
  while (patience_ && PQisBusy(connection_.get()) == 1) {
    if (::poll(&watched, 1, static_cast<int>(patience_->count() * 1000)) == 0) {
      ::shutdown(watched.fd, SHUT_RDWR);
      fail(Code::kUnavailable, "the database {} is away: it has been silent for {} s", name_,
           patience_->count());
    }
    if (PQconsumeInput(connection_.get()) != 1) return;
  }
}

// PostgreSQL's own timeout passes over a session that has sent half of its statements.
void Postgres::end_stalled_sessions() {
  run_script(R"(
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = current_user
      AND application_name = current_setting('application_name')
      AND state = 'active' AND wait_event = 'ClientRead' AND state_change < now() - interval '10s')");
}

Postgres::Result Postgres::finish_sent() {
  pg_conn* connection = connection_.get();
  const auto next = [&] {
    await_result();
    return Result(PQgetResult(connection), PQclear);
  };
  Result last(nullptr, PQclear);
  if (sent_.empty()) return last;
  const std::vector<std::string> sent = std::exchange(sent_, {});
  if (PQpipelineSync(connection) != 1) fail_with(nullptr);
  Result failure(nullptr, PQclear);
  for (const std::string& preparing : sent) {
    last = next();
    if (!last) fail_with(failure.get());
    // Nothing comes between one statement's result and the next's.
    next();
    const ExecStatusType status = PQresultStatus(last.get());
    if (status == PGRES_COMMAND_OK || status == PGRES_TUPLES_OK) continue;
    statements_.erase(preparing);
    if (!failure) failure = std::move(last);
  }
  const bool is_in_step = PQresultStatus(next().get()) == PGRES_PIPELINE_SYNC;
  if (failure || !is_in_step) fail_with(failure.get());
  return last;
}

Rows Postgres::select(const std::string& sql, std::span<const Value> values) {
  send(sql, values);
  return Rows(std::make_unique<ResultCursor>(finish_sent()));
}

void Postgres::execute(const std::string& sql, std::span<const Value> values) {
  constexpr std::size_t kMostQueued = 1000;
  send(sql, values);
  if (sent_.size() >= kMostQueued) finish_sent();
}

void Postgres::run_script(const std::string& sql) {
  finish_sent();
  PQexitPipelineMode(connection_.get());
  const Result result(PQexec(connection_.get(), sql.c_str()), PQclear);
  PQenterPipelineMode(connection_.get());
  if (!result || PQresultStatus(result.get()) == PGRES_FATAL_ERROR) fail_with(result.get());
}

void Postgres::lock(const std::string& name) {
  if (writes_beside_others() && locked_.insert(name).second)
    run("SELECT pg_advisory_xact_lock(hashtextextended(?, 0))", name);
}

std::int64_t Postgres::last_id(const std::string& table) {
  return integer(fmt::format("SELECT last_value FROM {}_id_seq WHERE is_called", table))
      .value_or(0);
}

void Postgres::set_last_id(const std::string& table, std::int64_t id) {
  run(fmt::format("SELECT setval('{}_id_seq', greatest(?1, 1), ?1 > 0)", table), id);
}

std::int64_t Postgres::size_bytes() {
  return integer("SELECT pg_database_size(current_database())").value_or(0);
}

void Postgres::transaction(Mode mode, const std::function<void()>& body) {
  mode_ = mode;
  locked_.clear();
  try {
    run(mode == Mode::kRead ? "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
                            : "BEGIN ISOLATION LEVEL READ COMMITTED");
    if (mode == Mode::kWriteUnsynced) run("SET LOCAL synchronous_commit = off");
    body();
    run("COMMIT");
    finish_sent();
  } catch (...) {
    roll_back();
    throw;
  }
}

// What is still queued may fail, and would take a ROLLBACK behind it along.
void Postgres::roll_back() noexcept {
  for (int tries = 0; tries < 2 && PQstatus(connection_.get()) == CONNECTION_OK; ++tries) try {
      run("ROLLBACK");
      finish_sent();
      return;
    } catch (const Error&) {
      continue;
    }
}

// A server that closes a connection first says why, so the end of it takes a second look.
bool Postgres::is_open() {
  pg_conn* connection = connection_.get();
  pollfd watched{socket(), POLLIN, 0};
  while (PQstatus(connection) == CONNECTION_OK && ::poll(&watched, 1, 0) > 0) {
    if (PQconsumeInput(connection) != 1) return false;
  }
  return PQstatus(connection) == CONNECTION_OK && PQtransactionStatus(connection) == PQTRANS_IDLE;
}

int Postgres::socket() const { return PQsocket(connection_.get()); }

std::vector<std::string> Postgres::take_notifications() {
  finish_sent();
  if (!is_open()) fail_with(nullptr);
  std::vector<std::string> payloads;
  while (PGnotify* notification = PQnotifies(connection_.get())) {
    if (notification->be_pid != PQbackendPID(connection_.get()))
      payloads.emplace_back(notification->extra);
    PQfreemem(notification);
  }
  return payloads;
}

void Postgres::fail_with(const pg_result* result) const {
  const char* reported = PQresultErrorField(result, PG_DIAG_SQLSTATE);
  const std::string state = reported ? reported : "08006";
  const char* primary = PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY);
  const std::string whole = primary ? primary : PQerrorMessage(connection_.get());
  const std::string reason = whole.substr(0, whole.find('\n'));
  const auto is_of = [&](std::initializer_list<const char*> classes) {
    return std::ranges::any_of(classes, [&](const char* one) { return state.starts_with(one); });
  };
  if (is_of({"40", "23505", "55P03"}))
    throw Conflict(Code::kUnavailable, fmt::format("the database {} is busy: {}", name_, reason));
  if (is_of({"53100"})) fail(Code::kResourceExhausted, "the database {}: {}", name_, reason);
  if (is_of({"54000"})) refuse("a name, an id or a list of labels is too long: {}", reason);
  if (is_of({"22021"})) refuse("a text is not UTF-8");
  // The connection, a standby, a timeout, resources, and an operator's order.
  if (is_of({"08", "25006", "25P03", "53", "57"}))
    fail(Code::kUnavailable, "the database {} is away: {}", name_, reason);
  fail(Code::kInternal, "the database {}: {}", name_, reason);
}

}  // namespace hone::server
