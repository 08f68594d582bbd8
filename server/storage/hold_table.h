#pragma once

#include <string>
#include <vector>

#include "server/storage/job_table.h"

namespace hone::server {

// One of a user's jobs or, with no job, the user.
struct Holder {
  std::string user;
  JobId job = 0;
};

// What a blob is held for.
namespace part {
// Its last byte has been verified, and nothing else holds it yet.
inline constexpr const char* kUploaded = "uploaded";
inline constexpr const char* kInputs = "inputs";
inline constexpr const char* kPrepared = "prepared";
inline constexpr const char* kResult = "result";
inline std::string checkpoint(std::int64_t step) { return "checkpoints/" + std::to_string(step); }
}  // namespace part

// Who holds which blob. A hold keeps the blob from being deleted, lets its holder read it, and
// counts towards the user's storage. A blob that loses its last hold is listed as released.
class HoldTable {
 public:
  using Hashes = std::vector<std::string>;

  explicit HoldTable(Database& database) : database_(database) {}

  void add(const Holder& holder, const std::string& part, const v1::File& file);
  void add(const Holder& holder, const std::string& part, const Files& files);
  void drop(const Holder& holder, const std::string& part);
  void drop_job(JobId job);
  // Those that a user made, and that no job has taken over.
  void drop_upload(const std::string& user, const std::string& sha256);
  void drop_uploads_before(std::int64_t seconds_since_1970);

  // Some of them may be held again.
  struct Released {
    Hashes hashes;
    std::int64_t last;
  };
  Released released();
  void forget(const Released& released);

  // A user has all that their jobs have.
  bool has(const Holder& holder, const std::string& sha256);
  bool is_held(const std::string& sha256);
  std::optional<std::int64_t> size_of(const std::string& sha256);
  // Without the uploads that no job has taken, which may not have arrived.
  Hashes all_in_use();
  // Held or released; sorted.
  Hashes all_known();
  std::int64_t bytes_of(const std::string& user);
  std::int64_t total_bytes();

 private:
  Database& database_;
};

}  // namespace hone::server
