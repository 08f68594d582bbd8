#include "server/store/blob_references.h"

namespace hone::server {

void BlobReferences::add(const BlobOwner& owner, const std::string& part, const v1::File& file) {
  database_.run(
      "INSERT INTO holds VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET time = excluded.time",
      owner.job, part, owner.user, file.sha256(), file.size_bytes(), timestamp_now().seconds());
}

void BlobReferences::add(const BlobOwner& owner, const std::string& part, const Files& files) {
  for (const v1::File& file : files) add(owner, part, file);
}

void BlobReferences::drop(const BlobOwner& owner, const std::string& part) {
  database_.run("DELETE FROM holds WHERE job = ? AND part = ? AND user = ?", owner.job, part,
                owner.user);
}

void BlobReferences::drop_job(JobId job) { database_.run("DELETE FROM holds WHERE job = ?", job); }

void BlobReferences::drop_upload(const std::string& user, const std::string& sha256) {
  database_.run("DELETE FROM holds WHERE job = 0 AND part = ? AND user = ? AND sha256 = ?",
                part::kUploaded, user, sha256);
}

void BlobReferences::drop_uploads_before(std::int64_t seconds_since_1970) {
  database_.run("DELETE FROM holds WHERE job = 0 AND part = ? AND time < ?", part::kUploaded,
                seconds_since_1970);
}

BlobReferences::Released BlobReferences::released() {
  return {database_.query("SELECT DISTINCT sha256 FROM released").all_text(),
          database_.integer("SELECT max(id) FROM released").value_or(0)};
}

void BlobReferences::forget(const Released& released) {
  database_.run("DELETE FROM released WHERE id <= ?", released.last);
}

bool BlobReferences::has(const BlobOwner& owner, const std::string& sha256) {
  const std::string sql =
      "SELECT 1 FROM holds INDEXED BY holds_by_hash WHERE sha256 = ? AND user = ?";
  if (owner.job == 0) return database_.integer(sql, sha256, owner.user).has_value();
  return database_.integer(sql + " AND job = ?", sha256, owner.user, owner.job).has_value();
}

bool BlobReferences::is_referenced(const std::string& sha256) {
  return database_.integer("SELECT 1 FROM holds WHERE sha256 = ?", sha256).has_value();
}

std::optional<std::int64_t> BlobReferences::size_of(const std::string& sha256) {
  return database_.integer("SELECT size FROM holds WHERE sha256 = ?", sha256);
}

BlobReferences::Hashes BlobReferences::all_in_use() {
  return database_.query("SELECT DISTINCT sha256 FROM holds WHERE part != ?", part::kUploaded)
      .all_text();
}

BlobReferences::Hashes BlobReferences::all_known() {
  return database_.query("SELECT sha256 FROM holds UNION SELECT sha256 FROM released ORDER BY 1")
      .all_text();
}

std::int64_t BlobReferences::bytes_of(const std::string& user) {
  return database_.integer("SELECT bytes FROM storage WHERE user = ?", user).value_or(0);
}

std::int64_t BlobReferences::total_bytes() {
  return database_.integer("SELECT sum(bytes) FROM storage").value_or(0);
}

}  // namespace hone::server
