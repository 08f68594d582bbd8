#include "server/store/blob_references.h"

#include "server/store/user_table.h"

namespace hone::server {

void BlobReferences::add(const BlobOwner& owner, const std::string& part, const v1::File& file) {
  database_.run(
      R"(INSERT INTO holds VALUES (?, ?, ?, ?, ?, ?)
         ON CONFLICT (job, part, "user", sha256) DO UPDATE SET time = excluded.time)",
      owner.job, part, owner.user, file.sha256(), file.size_bytes(), timestamp_now().seconds());
}

void BlobReferences::add(const BlobOwner& owner, const std::string& part, const Files& files) {
  for (const v1::File& file : files) add(owner, part, file);
}

// A deletion takes the user's lock only after its row's, and would deadlock with one that has it.
void BlobReferences::drop(const BlobOwner& owner, const std::string& part) {
  lock_user(database_, owner.user);
  database_.run(R"(DELETE FROM holds WHERE job = ? AND part = ? AND "user" = ?)", owner.job, part,
                owner.user);
}

void BlobReferences::drop_job(const BlobOwner& job) {
  lock_user(database_, job.user);
  database_.run("DELETE FROM holds WHERE job = ?", job.job);
}

void BlobReferences::drop_upload(const std::string& user, const std::string& sha256) {
  lock_user(database_, user);
  database_.run(R"(DELETE FROM holds WHERE job = 0 AND part = ? AND "user" = ? AND sha256 = ?)",
                part::kUploaded, user, sha256);
}

void BlobReferences::drop_uploads_before(std::int64_t seconds_since_1970) {
  database_.run("DELETE FROM holds WHERE job = 0 AND part = ? AND time < ?", part::kUploaded,
                seconds_since_1970);
}

BlobReferences::Released BlobReferences::released() {
  Released oldest;
  Rows rows = database_.query("SELECT id, sha256 FROM released ORDER BY id LIMIT 500");
  while (rows.next()) oldest[rows.integer(0)] = rows.bytes(1);
  return oldest;
}

void BlobReferences::forget(const Released& released) {
  for (const auto& [id, sha256] : released) database_.run("DELETE FROM released WHERE id = ?", id);
}

bool BlobReferences::has(const BlobOwner& owner, const std::string& sha256) {
  lock_user(database_, owner.user);
  const std::string sql = "SELECT 1 FROM holds" + database_.indexed_by("holds_by_hash") +
                          R"( WHERE sha256 = ? AND "user" = ?)";
  if (owner.job == 0) return database_.integer(sql + " LIMIT 1", sha256, owner.user).has_value();
  return database_.integer(sql + " AND job = ? LIMIT 1", sha256, owner.user, owner.job).has_value();
}

bool BlobReferences::lends(const std::string& sha256, const std::optional<std::string>& reader) {
  const auto find_holder = [&] {
    if (!reader)
      return database_.text(R"(SELECT "user" FROM holds WHERE sha256 = ? LIMIT 1)", sha256);
    return database_.text(
        R"(SELECT "user" FROM readers CROSS JOIN holds
           WHERE reader = ? AND holds.job = readers.job AND sha256 = ?
             AND (part IN (?, ?) OR part LIKE 'checkpoints/%') LIMIT 1)",
        *reader, sha256, part::kResult, part::kBase);
  };
  while (const std::optional<std::string> holder = find_holder()) {
    if (!database_.writes_beside_others() || has({*holder}, sha256)) return true;
  }
  return false;
}

bool BlobReferences::is_referenced(const std::string& sha256) {
  return size_of(sha256).has_value();
}

std::optional<std::int64_t> BlobReferences::size_of(const std::string& sha256) {
  return database_.integer("SELECT size FROM holds WHERE sha256 = ? LIMIT 1", sha256);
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
  return database_.integer(R"(SELECT bytes FROM storage WHERE "user" = ?)", user).value_or(0);
}

std::map<std::string, std::int64_t> BlobReferences::bytes_by_user() {
  std::map<std::string, std::int64_t> all;
  Rows rows = database_.query(R"(SELECT "user", bytes FROM storage)");
  while (rows.next()) all[rows.bytes(0)] = rows.integer(1);
  return all;
}

}  // namespace hone::server
