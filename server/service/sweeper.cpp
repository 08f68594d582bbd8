#include "server/service/sweeper.h"

#include <spdlog/spdlog.h>

#include "common/base/text.h"
#include "server/service/chat_sessions.h"
#include "server/service/user_files.h"

namespace hone::server {
namespace {

constexpr std::chrono::hours kUnusedUploadsLast{24};

// The files go before the commit, in case the disk is too full for one.
void remove_released(ServerState& server) {
  const File no_backup = server.blobs.open_root();
  if (!no_backup.try_lock()) return;
  const auto released =
      server.store.read([](Tables& tables) { return tables.references.released(); });
  for (const std::string& hash : released.hashes) {
    const auto lock = server.blobs.lock(hash);
    if (server.store.read([&](Tables& tables) { return tables.references.is_referenced(hash); }))
      continue;
    server.blobs.remove(hash);
  }
  if (!released.hashes.empty())
    server.store.write([&](Tables& tables) { tables.references.forget(released); });
}

void fail_damaged_jobs(ServerState& server) {
  for (const JobId id :
       server.store.read([](Tables& tables) { return tables.jobs.take_damaged(); })) {
    std::optional<JobRecord> record;
    server.store.write([&](Tables& tables) {
      record = tables.jobs.find(id);
      if (record && record->damaged()) tables.jobs.take_out_of_line(id);
      tables.jobs.take_damaged();
    });
    if (!record || !record->damaged()) continue;
    spdlog::error("{}", record->job().state_reason());
    server.fleet.track(*record);
  }
}

// A restart must know which workers are drained, and whether to wait for a GPU.
void record_workers(ServerState& server) {
  const std::vector<std::string> gone = server.fleet.take_gone_drained();
  const std::vector<std::string> with_gpus = server.fleet.gpu_workers();
  const auto recorded = server.store.read([](Tables& tables) {
    return tables.database.query("SELECT name FROM gpu_workers ORDER BY name").all_text();
  });
  if (gone.empty() && recorded == with_gpus) return;
  server.store.write([&](Tables& tables) {
    for (const std::string& name : gone)
      tables.database.run("DELETE FROM drained_workers WHERE name = ?", name);
    tables.database.run("DELETE FROM gpu_workers");
    for (const std::string& name : with_gpus)
      tables.database.run("INSERT INTO gpu_workers VALUES (?)", name);
  });
  server.notifier.notify(ServerState::kWaitingJobs);
}

void drop_uploads(ServerState& server, fs::file_time_type before) {
  server.blobs.drop_uploads(before, [&](const std::string& lease_id) {
    return server.store.read([&](Tables& tables) { return tables.jobs.find_by_lease(lease_id); })
        .has_value();
  });
}

void delete_old_jobs(ServerState& server, std::int64_t before) {
  for (const JobId id :
       server.store.read([&](Tables& tables) { return tables.jobs.ended_before(before); })) {
    const auto find = [&](Tables& tables) {
      const std::optional<JobRecord> record = tables.jobs.find(id);
      const bool is_old =
          record && record->job().has_end_time() && record->job().end_time().seconds() < before;
      return is_old ? record : std::nullopt;
    };
    if (server.change(find, &JobChange::remove))
      spdlog::info("{} is deleted for its age", job_name(id));
  }
}

}  // namespace

void sweep_released(ServerState& server) {
  drop_uploads(server, fs::file_time_type::min());
  remove_released(server);
  fail_damaged_jobs(server);
  sweep_chats(server);
  record_workers(server);
}

void sweep_all(ServerState& server, std::chrono::system_clock::time_point now,
               std::optional<Seconds> keep_jobs) {
  using std::chrono::system_clock;
  const system_clock::time_point unused_since = now - kUnusedUploadsLast;
  drop_uploads(server, std::chrono::file_clock::from_sys(unused_since));
  remove_released(server);
  sweep_expired_files(server, system_clock::to_time_t(now));
  if (keep_jobs)
    delete_old_jobs(server, system_clock::to_time_t(now) - std::llround(keep_jobs->count()));
  server.store.write([&](Tables& tables) {
    tables.references.drop_uploads_before(system_clock::to_time_t(unused_since));
  });
  sweep_released(server);
}

void warn_of_unknown_blobs(const BlobStore& blobs,
                           const std::function<BlobReferences::Hashes()>& known) {
  // A blob is recorded before it appears.
  const std::vector<std::string> stored = blobs.list();
  std::vector<std::string> unknown;
  std::ranges::set_difference(stored, known(), std::back_inserter(unknown));
  if (unknown.empty()) return;
  spdlog::warn(
      "the database knows nothing of {} in {}, such as {}; if it is an older copy, jobs are "
      "missing from it. Such files are never deleted",
      counted(std::ssize(unknown), "file"), blobs.root().string(), unknown.front());
}

}  // namespace hone::server
