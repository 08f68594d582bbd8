#include "server/storage/hold_table.h"

namespace hone::server {

void HoldTable::add(const Holder& holder, const std::string& part, const v1::File& file) {
  database_.run(
      "INSERT INTO holds VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET time = excluded.time",
      holder.job, part, holder.user, file.sha256(), file.size_bytes(), timestamp_now().seconds());
}

void HoldTable::add(const Holder& holder, const std::string& part, const Files& files) {
  for (const v1::File& file : files) add(holder, part, file);
}

void HoldTable::drop(const Holder& holder, const std::string& part) {
  database_.run("DELETE FROM holds WHERE job = ? AND part = ? AND user = ?", holder.job, part,
                holder.user);
}

void HoldTable::drop_job(JobId job) { database_.run("DELETE FROM holds WHERE job = ?", job); }

void HoldTable::drop_upload(const std::string& user, const std::string& sha256) {
  database_.run("DELETE FROM holds WHERE job = 0 AND part = ? AND user = ? AND sha256 = ?",
                part::kUploaded, user, sha256);
}

void HoldTable::drop_uploads_before(std::int64_t seconds_since_1970) {
  database_.run("DELETE FROM holds WHERE job = 0 AND time < ?", seconds_since_1970);
}

HoldTable::Released HoldTable::released() {
  return {database_.query("SELECT DISTINCT sha256 FROM released").all_text(),
          database_.integer("SELECT max(id) FROM released").value_or(0)};
}

void HoldTable::forget(const Released& released) {
  database_.run("DELETE FROM released WHERE id <= ?", released.last);
}

bool HoldTable::has(const Holder& holder, const std::string& sha256) {
  const std::string sql =
      "SELECT 1 FROM holds INDEXED BY holds_by_hash WHERE sha256 = ? AND user = ?";
  if (holder.job == 0) return database_.integer(sql, sha256, holder.user).has_value();
  return database_.integer(sql + " AND job = ?", sha256, holder.user, holder.job).has_value();
}

bool HoldTable::is_held(const std::string& sha256) {
  return database_.integer("SELECT 1 FROM holds WHERE sha256 = ?", sha256).has_value();
}

std::optional<std::int64_t> HoldTable::size_of(const std::string& sha256) {
  return database_.integer("SELECT size FROM holds WHERE sha256 = ?", sha256);
}

HoldTable::Hashes HoldTable::all_in_use() {
  return database_.query("SELECT DISTINCT sha256 FROM holds WHERE part != ?", part::kUploaded)
      .all_text();
}

HoldTable::Hashes HoldTable::all_known() {
  return database_.query("SELECT sha256 FROM holds UNION SELECT sha256 FROM released ORDER BY 1")
      .all_text();
}

std::int64_t HoldTable::bytes_of(const std::string& user) {
  return database_.integer("SELECT bytes FROM storage WHERE user = ?", user).value_or(0);
}

std::int64_t HoldTable::total_bytes() {
  return database_.integer("SELECT sum(bytes) FROM storage").value_or(0);
}

}  // namespace hone::server
