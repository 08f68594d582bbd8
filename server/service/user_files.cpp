#include "server/service/user_files.h"

#include <absl/strings/ascii.h>

#include "common/base/limits.h"
#include "common/base/text.h"

namespace hone::server {
namespace {

constexpr std::int64_t kUploadSeconds = 86'400;

std::string noun_of(FileRecord::Kind kind) {
  return absl::AsciiStrToLower(FileRecord::Kind_Name(kind));
}

void check_file_name(const std::string& name) {
  constexpr std::size_t kLongest = 240;
  if (name.empty() || name.size() > kLongest || name != as_valid_utf8(name))
    refuse("a file's name is 1 to {} bytes of UTF-8", kLongest);
}

FileRecord file_as(const FileRecord& described) {
  check_file_name(described.content().path());
  FileRecord file;
  file.set_kind(FileRecord::FILE);
  file.set_purpose(described.purpose());
  file.mutable_content()->set_path(described.content().path());
  if (described.file_seconds() > 0)
    file.set_expire_time(timestamp_now().seconds() + described.file_seconds());
  return file;
}

void drop_file(Tables& tables, const FileRecord& record) {
  tables.references.drop({record.owner()}, part::file(record.id()));
  tables.files.remove(record.id());
}

void close_upload(Tables& tables, const FileRecord& upload) {
  for (const FileRecord& piece : tables.files.parts_of(upload.id())) drop_file(tables, piece);
  tables.files.update(upload);
}

}  // namespace

IncomingFile::IncomingFile(const Call& call, std::int64_t expected)
    : call_(call), draft_(call.server.blobs.draft_folder(call.caller.user())) {
  reserve(expected);
}

// Other uploads may take the room meanwhile, so it is asked for again now and then.
void IncomingFile::reserve(std::int64_t bytes) {
  call_.server.store.read(
      [&](Tables& tables) { call_.server.require_room(tables, call_.caller.user(), bytes); });
  reserved_ = draft_.size() + std::clamp(bytes, limits::kChunkBytes, 64 * limits::kChunkBytes);
}

void IncomingFile::append(std::string_view bytes) {
  if (draft_.size() + std::ssize(bytes) > reserved_) {
    call_.require_present();
    reserve(std::ssize(bytes));
  }
  draft_.append(bytes);
  for (const char byte : bytes) {
    if (byte == '\n' || byte == '\r') is_in_line_ = false;
    if (!is_in_line_ && absl::ascii_isgraph(byte)) {
      is_in_line_ = true;
      ++lines_;
    }
  }
}

FileRecord UserFiles::find(Tables& tables, FileRecord::Kind kind, std::int64_t id) const {
  const std::optional<FileRecord> record = tables.files.find(id);
  if (!record || record->kind() != kind || !may_see(call_.caller, record->owner()) ||
      (record->expire_time() > 0 && record->expire_time() <= timestamp_now().seconds()))
    fail(Code::kNotFound, "there is no {} {}", noun_of(kind), id);
  return *record;
}

FileRecord UserFiles::find_open_upload(Tables& tables, std::int64_t id) const {
  FileRecord upload = find(tables, FileRecord::UPLOAD, id);
  if (upload.file_id() != 0 || upload.is_cancelled())
    fail(Code::kFailedPrecondition, "the upload is {}",
         upload.is_cancelled() ? "cancelled" : "complete");
  return upload;
}

FileRecord UserFiles::keep(FileRecord record, IncomingFile& content,
                           const std::function<void(Tables&, const FileRecord&)>& also) const {
  content.reserve(0);
  const std::string hash = content.draft_.finish();
  record.set_owner(call_.caller.user());
  record.set_create_time(timestamp_now().seconds());
  record.set_lines(content.lines_);
  record.mutable_content()->set_sha256(hash);
  record.mutable_content()->set_size_bytes(content.draft_.size());

  // No blob appears unrecorded, and no file is listed before its blob is there.
  const BlobOwner owner{record.owner()};
  const auto lock = server_.blobs.lock(hash);
  server_.blobs.adopt(content.draft_, {owner.user, "", hash}, [&](Tables& tables) {
    tables.references.add(owner, part::kUploaded, record.content());
  });
  server_.store.write([&](Tables& tables) {
    // Another call may have taken that reference over, and let it go.
    if (!tables.references.has(owner, hash))
      fail(Code::kUnavailable, "the file was deleted as it came");
    tables.files.insert(record);
    tables.references.add(owner, part::file(record.id()), record.content());
    tables.references.drop_upload(owner.user, hash);
    also(tables, record);
  });
  return record;
}

FileRecord UserFiles::add_file(const FileRecord& described, IncomingFile& content) const {
  if (content.draft_.size() == 0) refuse("the file is empty");
  return keep(file_as(described), content, [](Tables&, const FileRecord&) {});
}

FileRecord UserFiles::get(FileRecord::Kind kind, std::int64_t id) const {
  return server_.store.read([&](Tables& tables) { return find(tables, kind, id); });
}

std::vector<FileRecord> UserFiles::list(FileFilter filter) const {
  if (!sees_every_job(call_.caller)) filter.owner = call_.caller.user();
  return server_.store.read(
      [&](Tables& tables) { return tables.files.list(filter, timestamp_now().seconds()); });
}

Chunks UserFiles::read(const FileRecord& file) const {
  return BlobAccess(server_, call_.caller, "").read(file.content().sha256());
}

void UserFiles::remove(std::int64_t id) const {
  server_.store.write(
      [&](Tables& tables) { drop_file(tables, find(tables, FileRecord::FILE, id)); });
}

FileRecord UserFiles::begin_upload(FileRecord described) const {
  check_file_name(described.content().path());
  described.set_kind(FileRecord::UPLOAD);
  described.set_owner(call_.caller.user());
  described.set_create_time(timestamp_now().seconds());
  described.set_expire_time(described.create_time() + kUploadSeconds);
  server_.store.write([&](Tables& tables) {
    server_.require_room(tables, described.owner(), described.content().size_bytes());
    tables.files.insert(described);
  });
  return described;
}

FileRecord UserFiles::add_part(std::int64_t upload, IncomingFile& content) const {
  FileRecord piece;
  piece.set_kind(FileRecord::PART);
  piece.set_upload_id(upload);
  piece.set_expire_time(server_.store.read(
      [&](Tables& tables) { return find_open_upload(tables, upload).expire_time(); }));
  return keep(piece, content,
              [&](Tables& tables, const FileRecord&) { find_open_upload(tables, upload); });
}

FileRecord UserFiles::complete_upload(std::int64_t id, const std::vector<std::int64_t>& parts,
                                      const std::string& md5) const {
  if (FileRecord done = get(FileRecord::UPLOAD, id); done.file_id() != 0) return done;
  FileRecord upload =
      server_.store.read([&](Tables& tables) { return find_open_upload(tables, id); });
  std::vector<FileRecord> pieces;
  std::int64_t size = 0;
  for (const std::int64_t number : parts) {
    const FileRecord& piece = pieces.emplace_back(get(FileRecord::PART, number));
    if (piece.upload_id() != id) refuse("part {} is of another upload", number);
    size += piece.content().size_bytes();
  }
  if (size != upload.content().size_bytes())
    refuse("the parts have {} bytes, and the upload was to have {}", size,
           upload.content().size_bytes());

  IncomingFile whole(call_, size);
  std::optional<Digest> checksum;
  if (!md5.empty()) checksum.emplace("MD5");
  for (const FileRecord& piece : pieces) {
    for (const Chunks next = read(piece); const std::optional<std::string> bytes = next();) {
      whole.append(*bytes);
      if (checksum) checksum->add(*bytes);
    }
  }
  if (checksum && checksum->finish() != absl::AsciiStrToLower(md5))
    refuse("the parts do not have that md5");
  keep(file_as(upload), whole, [&](Tables& tables, const FileRecord& file) {
    upload = find_open_upload(tables, id);
    upload.set_file_id(file.id());
    close_upload(tables, upload);
  });
  return upload;
}

FileRecord UserFiles::cancel_upload(std::int64_t id) const {
  FileRecord upload;
  server_.store.write([&](Tables& tables) {
    upload = find(tables, FileRecord::UPLOAD, id);
    if (upload.is_cancelled()) return;
    upload = find_open_upload(tables, id);
    upload.set_is_cancelled(true);
    close_upload(tables, upload);
  });
  return upload;
}

void sweep_expired_files(ServerState& server, std::int64_t now) {
  server.store.write([&](Tables& tables) {
    for (const FileRecord& record : tables.files.expired(now)) drop_file(tables, record);
  });
}

}  // namespace hone::server
