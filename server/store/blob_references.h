#pragma once

#include <string>
#include <vector>

#include "server/store/job_table.h"

namespace hone::server {

// One of a user's jobs or, with no job, the user.
struct BlobOwner {
  std::string user;
  JobId job = 0;
};

// What a reference is for.
namespace part {
// Its last byte has been verified, and nothing else refers to it yet.
inline constexpr const char* kUploaded = "uploaded";
inline constexpr const char* kInputs = "inputs";
inline constexpr const char* kPrepared = "prepared";
inline constexpr const char* kResult = "result";
// The adapters that a CHAT job has been asked for.
inline constexpr const char* kGuests = "guests";
// Of a job that is shared: the uploaded model, without which an adapter is of no use.
inline constexpr const char* kBase = "base";
inline std::string file(std::int64_t id) { return "files/" + std::to_string(id); }
inline std::string checkpoint(std::int64_t step) { return "checkpoints/" + std::to_string(step); }
}  // namespace part

// Records which job or user refers to which blob. A reference keeps the blob from being deleted,
// lets its owner read it, and counts towards the user's storage. A blob that loses its last
// reference is listed as released, for the sweeper. On disk, the table is named `holds`.
//
// A write may add a reference only for bytes that it has verified, or beside one that it has found
// with `has` or `lends`. Those lock that one's user, so that it stays until the commit.
class BlobReferences {
 public:
  using Hashes = std::vector<std::string>;

  explicit BlobReferences(Database& database) : database_(database) {}

  void add(const BlobOwner& owner, const std::string& part, const v1::File& file);
  void add(const BlobOwner& owner, const std::string& part, const Files& files);
  void drop(const BlobOwner& owner, const std::string& part);
  void drop_job(const BlobOwner& job);
  // Those that a user made, and that no job has taken over.
  void drop_upload(const std::string& user, const std::string& sha256);
  void drop_uploads_before(std::int64_t seconds_since_1970);

  // The oldest few, by the numbers of their entries. Some of them may be referenced again.
  using Released = std::map<std::int64_t, std::string>;
  Released released();
  void forget(const Released& released);

  // A user has all that their jobs have.
  bool has(const BlobOwner& owner, const std::string& sha256);
  // Whether anyone has it; or for a `reader`, a result or a checkpoint that is shared with them.
  bool lends(const std::string& sha256, const std::optional<std::string>& reader);
  bool is_referenced(const std::string& sha256);
  std::optional<std::int64_t> size_of(const std::string& sha256);
  // Without the uploads that no job has taken, which may not have arrived.
  Hashes all_in_use();
  // Referenced or released; sorted.
  Hashes all_known();
  std::int64_t bytes_of(const std::string& user);
  std::map<std::string, std::int64_t> bytes_by_user();

 private:
  Database& database_;
};

}  // namespace hone::server
