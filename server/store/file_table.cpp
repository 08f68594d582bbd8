#include "server/store/file_table.h"

#include <fmt/format.h>

namespace hone::server {

void FileTable::insert(FileRecord& record) {
  record.set_id(
      *database_.integer("INSERT INTO files (kind, owner, purpose, upload, expire_time, record) "
                         "VALUES (?, ?, ?, ?, NULLIF(?, 0), ?) RETURNING id",
                         record.kind(), record.owner(), record.purpose(), record.upload_id(),
                         record.expire_time(), Bytes()));
  update(record);
}

void FileTable::update(const FileRecord& record) {
  database_.run("UPDATE files SET record = ? WHERE id = ?", record, record.id());
}

void FileTable::remove(std::int64_t id) { database_.run("DELETE FROM files WHERE id = ?", id); }

std::optional<FileRecord> FileTable::find(std::int64_t id) {
  Rows rows = database_.query("SELECT record FROM files WHERE id = ?" + database_.for_update(), id);
  return rows.next() ? rows.message<FileRecord>(0) : std::nullopt;
}

std::vector<FileRecord> FileTable::list(const FileFilter& filter, std::int64_t now) {
  return database_
      .query(fmt::format("SELECT record FROM files WHERE {} AND id {} ?2 AND kind = ?3 AND "
                         "?4 IN ('', purpose) AND coalesce(expire_time > ?5, TRUE) "
                         "ORDER BY id {} LIMIT ?6",
                         filter.owner ? "owner = ?1" : "?1 = ''", filter.oldest_first ? '>' : '<',
                         filter.oldest_first ? "ASC" : "DESC"),
             filter.owner.value_or(""), filter.after.value_or(filter.oldest_first ? 0 : INT64_MAX),
             FileRecord::FILE, filter.purpose, now, sql_limit(filter.limit))
      .all<FileRecord>();
}

std::vector<FileRecord> FileTable::parts_of(std::int64_t upload) {
  return database_.query("SELECT record FROM files WHERE upload = ? AND upload != 0", upload)
      .all<FileRecord>();
}

std::vector<FileRecord> FileTable::expired(std::int64_t now) {
  return database_.query("SELECT record FROM files WHERE expire_time <= ?", now).all<FileRecord>();
}

}  // namespace hone::server
