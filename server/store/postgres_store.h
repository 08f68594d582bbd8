#pragma once

#include <condition_variable>
#include <deque>
#include <vector>

#include "server/sql/postgres.h"
#include "server/store/store.h"

namespace hone::server {

// A store that any number of servers share. Each transaction borrows one of a few connections, in
// the order of asking, and a connection that has broken is made anew.
class PostgresStore final : public Store {
 public:
  // Unless it `is_read_only`, it makes the tables that are missing.
  PostgresStore(std::string url, int most_connections, bool is_read_only);

  void note(const Body& body) override { run(Postgres::Mode::kWriteUnsynced, body); }
  bool is_shared() const override { return true; }
  std::shared_ptr<void> keep_blobs() override;
  bool keeps_blobs(Tables& tables) override;

 private:
  struct Session {
    explicit Session(PostgresStore& store)
        : database(store.url_, store.patience_), tables{database, store.damaged} {}

    Postgres database;
    Tables tables;
  };

  void run_read(const Body& body) override { run(Postgres::Mode::kRead, body); }
  void run_write(const Body& body, const std::function<void()>& committed) override;
  void run(Postgres::Mode mode, const Body& body);

  // It is null if it has yet to be connected.
  std::unique_ptr<Session> borrow();
  void give_back(std::unique_ptr<Session> session);

  std::string url_;
  std::optional<std::chrono::seconds> patience_;
  std::mutex mutex_;
  // The last is the warmest.
  std::vector<std::unique_ptr<Session>> idle_;
  std::deque<std::condition_variable*> waiting_;
};

}  // namespace hone::server
