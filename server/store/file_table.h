#pragma once

#include "hone/internal/record.pb.h"
#include "server/sql/database.h"

namespace hone::server {

using internal::FileRecord;

struct FileFilter {
  std::optional<std::string> owner;
  // Empty for any.
  std::string purpose;
  bool oldest_first = false;
  // The last of the page before.
  std::optional<std::int64_t> after;
  int limit;
};

// The files that users have sent over HTTP, with their uploads and parts. Their content is in
// blobs.
class FileTable {
 public:
  explicit FileTable(Database& database) : database_(database) {}

  // Gives the record its id.
  void insert(FileRecord& record);
  void update(const FileRecord& record);
  void remove(std::int64_t id);

  std::optional<FileRecord> find(std::int64_t id);
  // Only whole files that last beyond `now`.
  std::vector<FileRecord> list(const FileFilter& filter, std::int64_t now);
  std::vector<FileRecord> parts_of(std::int64_t upload);
  std::vector<FileRecord> expired(std::int64_t now);

 private:
  Database& database_;
};

}  // namespace hone::server
