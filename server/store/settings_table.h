#pragma once

#include "server/sql/database.h"

namespace hone::server {

namespace setting {

// Only in PostgreSQL; SQLite has `user_version`.
inline constexpr const char* kFormat = "format";
// Random. It tells a database from a new one in its place, and from a backup of it.
inline constexpr const char* kIdentity = "identity";
// The identity of the place that holds this database's blobs.
inline constexpr const char* kBlobs = "blobs";
// That of the folder beside an SQLite file.
inline constexpr const char* kBlobsBeside = "beside";
// The hash of the database that `migrate` has copied, or `kUnfinished`.
inline constexpr const char* kMigration = "migration";
inline constexpr const char* kUnfinished = "unfinished";

}  // namespace setting

// What a database knows of itself.
class SettingsTable {
 public:
  explicit SettingsTable(Database& database) : database_(database) {}

  // In a write, this locks all of them.
  std::optional<std::string> get(const std::string& name) {
    database_.lock("settings");
    return database_.text("SELECT value FROM settings WHERE name = ?", name);
  }

  void set(const std::string& name, const std::string& value) {
    database_.run(
        "INSERT INTO settings VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET value = ?2", name,
        value);
  }

 private:
  Database& database_;
};

}  // namespace hone::server
