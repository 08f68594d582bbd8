#pragma once

#include "server/sql/database.h"

namespace hone::server {

// A blob on its way. Each sender has its own, so that none gains or suffers by another's bytes.
struct Upload {
  std::string user;
  // Empty unless a worker sends it.
  std::string lease_id;
  std::string sha256;
};

// Which object of a bucket holds which blob, and which hold nothing yet or nothing any more. No
// name is used twice, so a deletion that comes late cannot hit a blob that has been stored again.
// Times are in seconds since 1970.
class ObjectTable {
 public:
  struct Object {
    std::string name;
    std::int64_t size;
    bool is_damaged = false;
  };

  // Where an upload gathers.
  struct Staging {
    std::string name;
    std::int64_t size;
    // Empty if it has only one part.
    std::string multipart_id;
    // The bytes after its last whole part, and where they end.
    std::string tail;
    std::int64_t tail_end = 0;
  };

  explicit ObjectTable(Database& database) : database_(database) {}

  std::optional<Object> find(const std::string& sha256);
  void set_damaged(const std::string& sha256, const std::string& name, bool is_damaged);
  // Guards a blob against the two below.
  void lock(const std::string& sha256) { database_.lock("blob " + sha256); }
  // An object that it had before is loose until `due_time`.
  void put(const std::string& sha256, const Object& object, std::int64_t due_time);
  // Its object is loose, and due.
  void remove(const std::string& sha256);
  // Lists as released those that nothing refers to.
  void release_unreferenced();
  // For a copy of the database that has its blobs elsewhere.
  void clear();

  // A loose object is deleted at its time. An object is loose before it is written.
  void add_loose(const std::string& name, std::int64_t due_time);
  // False if it is gone or due before then, as a sweeper may be at it.
  bool take_loose(const std::string& name, std::int64_t safe_until);
  // The first few.
  std::vector<std::string> loose_by(std::int64_t time);
  bool is_loose(const std::string& name);
  void forget_loose(const std::string& name);

  // Without the tail, unless it is wanted.
  std::optional<Staging> find_upload(const Upload& upload, bool wants_tail);
  // False if the upload has a staging already.
  bool add_upload(const Upload& upload, const Staging& staging, std::int64_t time);
  // Keeps the tail if it reaches further than the last.
  void touch_upload(const Staging& staging, std::int64_t time);
  // Its object is loose, and due.
  void end_upload(const std::string& name);
  // Those that have not been touched since then, or whose lease is over.
  std::vector<std::string> abandoned_uploads(std::int64_t before);
  // The sizes that all the user's uploads are to reach.
  std::int64_t reserved_bytes(const std::string& user);

 private:
  Database& database_;
};

}  // namespace hone::server
