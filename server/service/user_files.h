// Files that a user keeps on the server under ids, for jobs to name. gRPC's clients have no need of
// them, as they name a blob by its hash.
#pragma once

#include "server/service/authorizer.h"
#include "server/service/blob_access.h"

namespace hone::server {

// The content of a file or of a part, as it arrives. The call must outlive it.
class IncomingFile {
 public:
  // Refuses at once if there is no room for `expected` bytes, and later if more come than fit.
  IncomingFile(const Call& call, std::int64_t expected);
  void append(std::string_view bytes);
  std::int64_t size() const { return draft_.size(); }

 private:
  friend class UserFiles;
  void reserve(std::int64_t bytes);

  const Call& call_;
  Draft draft_;
  std::int64_t reserved_ = 0;
  std::int64_t lines_ = 0;
  bool is_in_line_ = false;
};

// What one caller may do with them. One that it may not see is Code::kNotFound. The call must
// outlive this.
class UserFiles {
 public:
  explicit UserFiles(const Call& call) : call_(call), server_(call.server) {}

  // `described` has the name, the purpose and any `file_seconds`; for an upload, also the size.
  FileRecord add_file(const FileRecord& described, IncomingFile& content) const;
  FileRecord get(FileRecord::Kind kind, std::int64_t id) const;
  std::vector<FileRecord> list(FileFilter filter) const;
  Chunks read(const FileRecord& file) const;
  // The jobs that have taken it keep its content.
  void remove(std::int64_t id) const;

  // An upload and its parts last for a day.
  FileRecord begin_upload(FileRecord described) const;
  FileRecord add_part(std::int64_t upload, IncomingFile& content) const;
  // These two are safe to repeat. An empty `md5` is not checked.
  FileRecord complete_upload(std::int64_t id, const std::vector<std::int64_t>& parts,
                             const std::string& md5) const;
  FileRecord cancel_upload(std::int64_t id) const;

 private:
  FileRecord find(Tables& tables, FileRecord::Kind kind, std::int64_t id) const;
  FileRecord find_open_upload(Tables& tables, std::int64_t id) const;
  // `also` runs in the same transaction, once the record has its id.
  FileRecord keep(FileRecord record, IncomingFile& content,
                  const std::function<void(Tables&, const FileRecord&)>& also) const;

  const Call& call_;
  ServerState& server_;
};

void sweep_expired_files(ServerState& server, std::int64_t now);

}  // namespace hone::server
