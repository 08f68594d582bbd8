#pragma once

#include <map>

#include "hone/v1/access_service.pb.h"
#include "server/sql/database.h"

namespace hone::server {

// Guards a user's references to blobs, their turns and their cap. It is taken after any job's lock.
inline void lock_user(Database& database, const std::string& user) {
  database.lock("user " + user);
}

// Since 1970, in UTC.
using Day = std::chrono::sys_days;

// Tokens, and what each user may hold and has used.
class UserTable {
 public:
  explicit UserTable(Database& database) : database_(database) {}

  // Oldest first, each after the hash of its secret. One that is damaged has no role, and is
  // revoked. In a write, this locks all of them.
  std::vector<std::pair<std::string, v1::Token>> tokens();
  bool knows_secret(const std::string& secret_sha256);
  void put_token(std::int64_t id, const std::string& secret_sha256, const v1::Token& token);

  void set_cap(const std::string& user, std::optional<std::int64_t> max_devices);
  std::map<std::string, std::int64_t> caps();

  // For a lease that ends, with its times since 1970. A preparation holds no devices.
  void end_turn(const std::string& user, std::int64_t devices, Seconds start, Seconds end);
  // Of the leases that have ended, by user.
  std::map<std::string, Seconds> device_time(Day first, Day last);

 private:
  Database& database_;
};

}  // namespace hone::server
