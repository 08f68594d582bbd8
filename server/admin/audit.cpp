#include <set>

#include "common/base/error.h"
#include "common/base/hash.h"
#include "server/admin/admin.h"
#include "server/base/placement.h"
#include "server/blobs/blob_store.h"
#include "server/service/sweeper.h"
#include "server/store/schema.h"

namespace hone::server {
namespace {

class Audit {
 public:
  explicit Audit(const fs::path& folder)
      : tables_{{find_database(folder), Database::Access::kReadOnly}}, blobs_(folder) {}

  std::vector<std::string> run() {
    const File keeps_blobs = blobs_.open_root();
    keeps_blobs.lock({}, File::Lock::kShared);
    require_readable_format(tables_.database);
    std::vector<std::string> held;
    tables_.database.transaction([&] {
      check_tables();
      check_jobs();
      held = tables_.references.all_in_use();
    });
    warn_of_unknown_blobs(blobs_, [&] { return tables_.references.all_known(); });
    for (const std::string& hash : held) {
      const fs::path path = blobs_.path_of(hash);
      if (!fs::exists(path) || sha256_of_file(path) != hash)
        note("{} is damaged or missing", path.string());
    }
    return findings_;
  }

 private:
  template <class... Args>
  void note(fmt::format_string<Args...> format, Args&&... args) {
    findings_.push_back(fmt::format(format, std::forward<Args>(args)...));
  }

  void check_tables() {
    const auto each = [&](const char* sql, const char* finding) {
      for (const std::string& text : tables_.database.query(sql).all_text())
        note("{}: {}", finding, text);
    };
    each("SELECT * FROM pragma_integrity_check WHERE integrity_check != 'ok'",
         "the database is damaged");
    each("SELECT DISTINCT \"table\" FROM pragma_foreign_key_check", "rows without their job");
    each("SELECT DISTINCT job FROM holds WHERE job != 0 AND job NOT IN (SELECT id FROM jobs)",
         "blobs are held by a job that is gone");
    each(
        "SELECT user FROM storage WHERE bytes != (SELECT total(size) FROM "
        "(SELECT DISTINCT sha256, size FROM holds WHERE holds.user = storage.user)) + "
        "(SELECT total(submitted_bytes) FROM jobs WHERE owner = storage.user)",
        "a user's storage is miscounted");
  }

  void check_jobs() {
    for (const JobId id : tables_.jobs.ids()) {
      const JobRecord record = *tables_.jobs.find(id);
      if (record.damaged()) {
        note("job {}: its columns differ from its record, or that is damaged", id);
        continue;
      }
      check_state(id, record);
      check_log(id, record.job());
      check_files(id, record);
    }
  }

  void check_state(JobId id, const JobRecord& record) {
    const v1::Job& job = record.job();
    const bool is_leased = !record.lease_id().empty();
    if (job.state() != v1::Job::PREPARING && is_leased != (job.state() == v1::Job::RUNNING)) {
      note("job {} is {} {} a lease", id, v1::Job::State_Name(job.state()),
           is_leased ? "with" : "without");
    }
    const auto agrees = tables_.database.integer(
        "SELECT (state, lease_id, owner, needs, priority) IS (?, NULLIF(?, ''), ?, ?, ?) FROM jobs "
        "WHERE id = ?",
        job.state(), record.lease_id(), job.owner(), needs_of(job), job.spec().priority(), id);
    if (agrees != 1) note("job {}: its columns differ from its record", id);
  }

  void check_log(JobId id, const v1::Job& job) {
    std::vector<v1::Event> events;
    v1::Job::State state = v1::Job::STATE_UNSPECIFIED;
    tables_.jobs.read_events(id, 0, [&](v1::Event event) {
      if (event.message().text() == kDamagedEvent)
        note("job {}: entry {} of its log is damaged", id, event.sequence());
      if (event.has_state_change()) state = event.state_change().state();
      events.push_back(std::move(event));
      return true;
    });
    if (events.empty() || events.back().sequence() != std::ssize(events))
      note("job {}: its log has a gap", id);
    if (state != job.state()) note("job {}: its log ends in another state", id);

    drop_superseded(events);
    std::int64_t step = INT64_MIN;
    for (const v1::Event& event : events) {
      if (!event.has_metrics()) continue;
      if (event.metrics().step() <= step)
        note("job {}: step {} is recorded twice", id, event.metrics().step());
      step = event.metrics().step();
    }
  }

  void check_files(JobId id, const JobRecord& record) {
    if (tables_.database.integer("SELECT count(*) FROM checkpoints WHERE job = ?", id) !=
        std::ssize(tables_.jobs.checkpoints(id)))
      note("job {}: the record of a checkpoint is damaged", id);
    std::set<std::string> needed;
    const auto add = [&](const std::string& part, const Files& files) {
      for (const v1::File& file : files) needed.insert(part + " " + file.sha256());
    };
    add(part::kInputs, record.job().inputs());
    add(part::kPrepared, record.prepared());
    add(part::kResult, record.job().result());
    for (const v1::Checkpoint& checkpoint : tables_.jobs.checkpoints(id)) {
      add(part::checkpoint(checkpoint.step()), checkpoint.files());
    }
    const auto held =
        tables_.database
            .query("SELECT part || ' ' || sha256 FROM holds WHERE job = ? AND part NOT IN (?, ?)",
                   id, part::kGuests, record.lease_id().empty() ? "" : part::kUploaded)
            .all_text();
    if (needed != std::set(held.begin(), held.end()))
      note("job {} does not hold exactly the blobs of its files", id);
  }

  Tables tables_;
  BlobStore blobs_;
  std::vector<std::string> findings_;
};

}  // namespace

std::vector<std::string> audit(const fs::path& data_folder) { return Audit(data_folder).run(); }

}  // namespace hone::server
