#include "server/service/server_state.h"

#include "common/base/error.h"
#include "common/base/proto_json.h"
#include "common/base/text.h"
#include "server/store/schema.h"

namespace hone::server {

namespace {

fs::path checked_folder(const fs::path& folder) {
  require_database_for_blobs(folder);
  return folder;
}

}  // namespace

ServerState::ServerState(const fs::path& folder, Options given)
    : options(std::move(given)),
      blobs(checked_folder(folder)),
      secret_key(options.secret_key_file.value_or(folder / kSecretKeyFile)),
      store(folder / kDatabaseFile, secret_key),
      fleet(options.clock, options.lease) {
  store.read([&](Tables& tables) {
    for (const JobRecord& record : tables.jobs.leased()) fleet.track(record);
    for (const std::string& name :
         tables.database.query("SELECT name FROM drained_workers").all_text())
      fleet.set_draining(name, true);
    for (const std::string& name : tables.database.query("SELECT name FROM gpu_workers").all_text())
      fleet.await_gpu_worker(name);
  });
}

std::optional<JobRecord> ServerState::change(
    const std::function<std::optional<JobRecord>(Tables&)>& find,
    const std::function<void(JobChange&)>& edit) {
  std::optional<JobRecord> before;
  std::optional<JobChange> change;
  bool changed = false;
  store.write(
      [&](Tables& tables) {
        before = find(tables);
        if (!before) return;
        edit(change.emplace(tables, blobs, *before));
        const bool edited = canonical_bytes(change->record()) != canonical_bytes(*before);
        if (edited) tables.jobs.update(change->record());
        changed = edited || change->effects().deleted;
      },
      [&] {
        if (changed) announce(*before, *change);
      });
  return change ? std::optional(change->record()) : std::nullopt;
}

void ServerState::announce(const JobRecord& before, const JobChange& change) {
  const v1::Job& job = change.record().job();
  fleet.track(change.record());
  options.observer({before.job().state(), before.job().step(), job, change.effects().events});
  notifier.notify(job_id(job.name()));
  const bool waits = job.state() == v1::Job::PREPARING || job.state() == v1::Job::QUEUED;
  // The devices that were held for it are waiting for their ranks.
  const bool has_gathered = before.replicas().empty() && !change.record().replicas().empty();
  if (has_gathered || (waits && change.record().lease_id().empty())) notifier.notify(kWaitingJobs);
}

void ServerState::require_room(Tables& tables, const std::string& user, std::int64_t more) const {
  const std::int64_t used = tables.references.bytes_of(user) + blobs.received_bytes(user);
  if (more > options.most_bytes_a_user - used) {
    fail(
        Code::kResourceExhausted,
        "a user may store {} on this server (--max_user_storage); {} is in use, and this needs {}: "
        "delete some jobs",
        format_bytes(options.most_bytes_a_user), format_bytes(used), format_bytes(more));
  }
  blobs.require_room(more);
}

}  // namespace hone::server
