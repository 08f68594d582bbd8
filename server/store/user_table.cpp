#include "server/store/user_table.h"

#include <fmt/format.h>

#include "common/base/jobs.h"

namespace hone::server {

std::vector<std::pair<std::string, v1::Token>> UserTable::tokens() {
  database_.lock("tokens");
  std::vector<std::pair<std::string, v1::Token>> all;
  for (Rows rows = database_.query("SELECT secret_sha256, token FROM tokens ORDER BY id");
       rows.next();) {
    const std::string name = fmt::format("tokens/{}", all.size() + 1);
    v1::Token token = rows.message<v1::Token>(1).value_or(v1::Token());
    if (token.name() != name || token.role() == v1::Token::ROLE_UNSPECIFIED) {
      token.Clear();
      token.set_name(name);
      *token.mutable_revoke_time() = timestamp_now();
    }
    all.emplace_back(rows.bytes(0), token);
  }
  return all;
}

bool UserTable::knows_secret(const std::string& secret_sha256) {
  return database_.integer("SELECT 1 FROM tokens WHERE secret_sha256 = ?", secret_sha256)
      .has_value();
}

void UserTable::put_token(std::int64_t id, const std::string& secret_sha256,
                          const v1::Token& token) {
  database_.run("INSERT INTO tokens VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET token = ?3",
                id, secret_sha256, token);
}

void UserTable::set_cap(const std::string& user, std::optional<std::int64_t> max_devices) {
  lock_user(database_, user);
  database_.run(
      "INSERT INTO users (name, max_devices) VALUES (?, ?) "
      "ON CONFLICT (name) DO UPDATE SET max_devices = excluded.max_devices",
      user, max_devices);
}

std::map<std::string, std::int64_t> UserTable::caps() {
  std::map<std::string, std::int64_t> all;
  Rows rows = database_.query("SELECT name, max_devices FROM users WHERE max_devices IS NOT NULL");
  while (rows.next()) all[rows.bytes(0)] = rows.integer(1);
  return all;
}

void UserTable::end_turn(const std::string& user, std::int64_t devices, Seconds start,
                         Seconds end) {
  using std::chrono::days;
  lock_user(database_, user);
  database_.run(
      fmt::format(
          "INSERT INTO users (name, {0}) VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET {0} = ?2",
          devices > 0 ? "last_attempt" : "last_preparation"),
      user, to_micros(end));
  for (days day = std::chrono::floor<days>(start); devices > 0 && day < end; ++day) {
    const Seconds held = std::min<Seconds>(end, day + days(1)) - std::max<Seconds>(start, day);
    database_.run(
        "INSERT INTO device_time VALUES (?1, ?2, ?3) "
        "ON CONFLICT (owner, day) DO UPDATE SET micros = device_time.micros + ?3",
        user, day.count(), devices * std::max<std::int64_t>(to_micros(held), 0));
  }
}

std::map<std::string, Seconds> UserTable::device_time(Day first, Day last) {
  std::map<std::string, Seconds> all;
  Rows rows = database_.query(
      "SELECT owner, CAST(sum(micros) AS BIGINT) FROM device_time WHERE day BETWEEN ? AND ? "
      "GROUP BY owner",
      first.time_since_epoch().count(), last.time_since_epoch().count());
  while (rows.next()) all[rows.bytes(0)] = from_micros(rows.integer(1));
  return all;
}

}  // namespace hone::server
