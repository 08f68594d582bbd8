#include "server/store/postgres_store.h"

#include <absl/cleanup/cleanup.h>

#include "server/store/postgres_schema.h"

namespace hone::server {

PostgresStore::PostgresStore(std::string url, int most_connections, bool is_read_only)
    : url_(std::move(url)), idle_(most_connections) {
  // An audit asks questions that take long.
  if (!is_read_only) patience_ = std::chrono::minutes(1);
  run(is_read_only ? Postgres::Mode::kRead : Postgres::Mode::kWrite, prepare_schema);
}

std::shared_ptr<void> PostgresStore::keep_blobs() {
  const auto connection = std::make_shared<Postgres>(url_);
  connection->run_script(
      "SET lock_timeout = 0; SELECT pg_advisory_lock_shared(hashtextextended('blobs', 0))");
  return connection;
}

bool PostgresStore::keeps_blobs(Tables& tables) {
  return tables.database.integer(
             "SELECT pg_try_advisory_xact_lock(hashtextextended('blobs', 0))") == 0;
}

std::unique_ptr<PostgresStore::Session> PostgresStore::borrow() {
  constexpr Seconds kLongestWait{10};
  std::condition_variable turn;
  std::unique_lock lock(mutex_);
  waiting_.push_back(&turn);
  const absl::Cleanup leave = [&] {
    waiting_.erase(std::ranges::find(waiting_, &turn));
    if (!waiting_.empty() && !idle_.empty()) waiting_.front()->notify_one();
  };
  if (!turn.wait_for(lock, kLongestWait,
                     [&] { return waiting_.front() == &turn && !idle_.empty(); })) {
    fail(Code::kUnavailable,
         "the database is away or slow: none of its connections (--database_connections) came free "
         "in {:g} s",
         kLongestWait.count());
  }
  std::unique_ptr<Session> session = std::move(idle_.back());
  idle_.pop_back();
  return session;
}

void PostgresStore::give_back(std::unique_ptr<Session> session) {
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(session));
  if (!waiting_.empty()) waiting_.front()->notify_one();
}

void PostgresStore::run(Postgres::Mode mode, const Body& body) {
  constexpr int kMostTries = 6;
  std::unique_ptr<Session> session = borrow();
  const absl::Cleanup at_the_end = [&] { give_back(std::move(session)); };
  if (session && !session->database.is_open()) session.reset();
  if (!session) session = std::make_unique<Session>(*this);
  for (int tries = 1;; ++tries) try {
      return session->database.transaction(mode, [&] { body(session->tables); });
    } catch (const Conflict&) {
      if (tries == kMostTries) throw;
      session->database.end_stalled_sessions();
    }
}

void PostgresStore::run_write(const Body& body, const std::function<void()>& committed) {
  run(Postgres::Mode::kWrite, body);
  committed();
}

}  // namespace hone::server
