#include "server/store/object_table.h"

#include <fmt/format.h>

namespace hone::server {

std::optional<ObjectTable::Object> ObjectTable::find(const std::string& sha256) {
  Rows rows =
      database_.query("SELECT name, size, is_damaged FROM objects WHERE sha256 = ?", sha256);
  if (!rows.next()) return std::nullopt;
  return Object{rows.bytes(0), rows.integer(1), rows.integer(2) == 1};
}

void ObjectTable::set_damaged(const std::string& sha256, const std::string& name, bool is_damaged) {
  database_.run("UPDATE objects SET is_damaged = ? WHERE sha256 = ? AND name = ?",
                is_damaged ? 1 : 0, sha256, name);
}

void ObjectTable::put(const std::string& sha256, const Object& object, std::int64_t due_time) {
  lock(sha256);
  if (const auto before = find(sha256)) add_loose(before->name, due_time);
  database_.run(
      "INSERT INTO objects VALUES (?1, ?2, ?3, 0) "
      "ON CONFLICT (sha256) DO UPDATE SET (name, size, is_damaged) = (?2, ?3, 0)",
      sha256, object.name, object.size);
}

void ObjectTable::remove(const std::string& sha256) {
  database_.run("INSERT INTO loose_objects SELECT name, 0 FROM objects WHERE sha256 = ?", sha256);
  database_.run("DELETE FROM objects WHERE sha256 = ?", sha256);
}

void ObjectTable::release_unreferenced() {
  database_.run(
      "INSERT INTO released (sha256) SELECT sha256 FROM objects "
      "WHERE NOT EXISTS (SELECT 1 FROM holds WHERE holds.sha256 = objects.sha256)");
}

void ObjectTable::clear() {
  database_.run_script("DELETE FROM objects; DELETE FROM loose_objects; DELETE FROM uploads");
}

void ObjectTable::add_loose(const std::string& name, std::int64_t due_time) {
  database_.run(
      "INSERT INTO loose_objects VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET due_time = ?2",
      name, due_time);
}

bool ObjectTable::take_loose(const std::string& name, std::int64_t safe_until) {
  return database_
      .integer("DELETE FROM loose_objects WHERE name = ? AND due_time > ? RETURNING 1", name,
               safe_until)
      .has_value();
}

std::vector<std::string> ObjectTable::loose_by(std::int64_t time) {
  return database_.query("SELECT name FROM loose_objects WHERE due_time <= ? LIMIT 100", time)
      .all_text();
}

bool ObjectTable::is_loose(const std::string& name) {
  return database_.integer("SELECT 1 FROM loose_objects WHERE name = ?", name).has_value();
}

void ObjectTable::forget_loose(const std::string& name) {
  database_.run("DELETE FROM loose_objects WHERE name = ?", name);
}

std::optional<ObjectTable::Staging> ObjectTable::find_upload(const Upload& upload,
                                                             bool wants_tail) {
  Rows rows =
      database_.query(fmt::format("SELECT name, size, multipart_id, {}, tail_end FROM uploads "
                                  "WHERE owner = ? AND lease_id = ? AND sha256 = ?",
                                  wants_tail ? "tail" : "''"),
                      upload.user, upload.lease_id, upload.sha256);
  if (!rows.next()) return std::nullopt;
  return Staging{rows.bytes(0), rows.integer(1), rows.bytes(2), rows.bytes(3), rows.integer(4)};
}

bool ObjectTable::add_upload(const Upload& upload, const Staging& staging, std::int64_t time) {
  return database_
      .integer(
          "INSERT INTO uploads VALUES (?, ?, ?, ?, ?, ?, ?, 0, ?) ON CONFLICT DO NOTHING RETURNING "
          "1",
          upload.user, upload.lease_id, upload.sha256, staging.size, staging.name,
          staging.multipart_id, time, Bytes())
      .has_value();
}

void ObjectTable::touch_upload(const Staging& staging, std::int64_t time) {
  database_.run("UPDATE uploads SET time = ? WHERE name = ?", time, staging.name);
  if (staging.tail.empty()) return;
  database_.run("UPDATE uploads SET (tail, tail_end) = (?1, ?2) WHERE name = ?3 AND tail_end < ?2",
                Bytes{staging.tail}, staging.tail_end, staging.name);
}

void ObjectTable::end_upload(const std::string& name) {
  database_.run("DELETE FROM uploads WHERE name = ?", name);
  add_loose(name, 0);
}

std::vector<std::string> ObjectTable::abandoned_uploads(std::int64_t before) {
  return database_
      .query(
          "SELECT name FROM uploads WHERE time < ? OR (lease_id != '' AND "
          "NOT EXISTS (SELECT 1 FROM jobs WHERE jobs.lease_id = uploads.lease_id)) ORDER BY name",
          before)
      .all_text();
}

std::int64_t ObjectTable::reserved_bytes(const std::string& user) {
  return database_.integer("SELECT CAST(sum(size) AS BIGINT) FROM uploads WHERE owner = ?", user)
      .value_or(0);
}

}  // namespace hone::server
