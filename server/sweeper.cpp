#include "server/sweeper.h"

#include <spdlog/spdlog.h>

#include "common/text.h"

namespace hone::server {
namespace {

constexpr std::chrono::hours kUnusedUploadsLast{24};

// The files go before the commit, in case the disk is too full for one.
void remove_released(Ledger& ledger) {
  const File no_backup = ledger.blobs.open_root();
  if (!no_backup.try_lock()) return;
  const auto released = ledger.store.read([](Tables& tables) { return tables.holds.released(); });
  for (const std::string& hash : released.hashes) {
    const auto lock = ledger.blobs.lock(hash);
    if (ledger.store.read([&](Tables& tables) { return tables.holds.is_held(hash); })) continue;
    ledger.blobs.remove(hash);
  }
  if (!released.hashes.empty())
    ledger.store.write([&](Tables& tables) { tables.holds.forget(released); });
}

void fail_damaged_jobs(Ledger& ledger) {
  for (const JobId id :
       ledger.store.read([](Tables& tables) { return tables.jobs.take_damaged(); })) {
    std::optional<JobRecord> record;
    ledger.store.write([&](Tables& tables) {
      record = tables.jobs.find(id);
      if (record && record->damaged()) tables.jobs.take_out_of_line(id);
      tables.jobs.take_damaged();
    });
    if (!record || !record->damaged()) continue;
    spdlog::error("{}", record->job().state_reason());
    ledger.fleet.track(*record);
  }
}

// A restart must know which workers are drained, and whether to wait for a GPU.
void record_workers(Ledger& ledger) {
  const std::vector<std::string> gone = ledger.fleet.take_gone_drained();
  const std::vector<std::string> with_gpus = ledger.fleet.gpu_workers();
  const auto recorded = ledger.store.read([](Tables& tables) {
    return tables.database.query("SELECT name FROM gpu_workers ORDER BY name").all_text();
  });
  if (gone.empty() && recorded == with_gpus) return;
  ledger.store.write([&](Tables& tables) {
    for (const std::string& name : gone)
      tables.database.run("DELETE FROM drained_workers WHERE name = ?", name);
    tables.database.run("DELETE FROM gpu_workers");
    for (const std::string& name : with_gpus)
      tables.database.run("INSERT INTO gpu_workers VALUES (?)", name);
  });
  ledger.notifier.notify(Ledger::kWaitingJobs);
}

void drop_uploads(Ledger& ledger, fs::file_time_type before) {
  ledger.blobs.drop_uploads(before, [&](const std::string& lease_id) {
    return ledger.store.read([&](Tables& tables) { return tables.jobs.find_by_lease(lease_id); })
        .has_value();
  });
}

void delete_old_jobs(Ledger& ledger, std::int64_t before) {
  for (const JobId id :
       ledger.store.read([&](Tables& tables) { return tables.jobs.ended_before(before); })) {
    const auto find = [&](Tables& tables) {
      const std::optional<JobRecord> record = tables.jobs.find(id);
      const bool is_old =
          record && record->job().has_end_time() && record->job().end_time().seconds() < before;
      return is_old ? record : std::nullopt;
    };
    if (ledger.change(find, &JobChange::remove))
      spdlog::info("{} is deleted for its age", job_name(id));
  }
}

}  // namespace

void sweep_released(Ledger& ledger) {
  drop_uploads(ledger, fs::file_time_type::min());
  remove_released(ledger);
  fail_damaged_jobs(ledger);
  record_workers(ledger);
}

void sweep_all(Ledger& ledger, std::chrono::system_clock::time_point now,
               std::optional<Seconds> keep_jobs) {
  using std::chrono::system_clock;
  const system_clock::time_point unused_since = now - kUnusedUploadsLast;
  drop_uploads(ledger, std::chrono::file_clock::from_sys(unused_since));
  remove_released(ledger);
  if (keep_jobs)
    delete_old_jobs(ledger, system_clock::to_time_t(now) - std::llround(keep_jobs->count()));
  ledger.store.write([&](Tables& tables) {
    tables.holds.drop_uploads_before(system_clock::to_time_t(unused_since));
  });
  sweep_released(ledger);
}

void warn_of_unknown_blobs(const BlobStore& blobs,
                           const std::function<HoldTable::Hashes()>& known) {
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
