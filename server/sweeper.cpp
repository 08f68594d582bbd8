#include "server/sweeper.h"

#include <spdlog/spdlog.h>

namespace hone::server {
namespace {

constexpr std::chrono::hours kUnusedUploadsLast{24};

void remove_unheld(Ledger& ledger, const std::vector<std::string>& hashes) {
  for (const std::string& hash : hashes) {
    const auto lock = ledger.blobs.lock(hash);
    if (ledger.store.read([&](Tables& tables) { return tables.holds.is_held(hash); })) continue;
    ledger.blobs.remove(hash);
  }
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
  const File no_backup = ledger.blobs.open_root();
  if (no_backup.try_lock()) remove_unheld(ledger, ledger.take_released());
}

void sweep_all(Ledger& ledger, std::chrono::system_clock::time_point now,
               std::optional<Seconds> keep_jobs) {
  using std::chrono::system_clock;
  const system_clock::time_point unused_since = now - kUnusedUploadsLast;
  drop_uploads(ledger, std::chrono::file_clock::from_sys(unused_since));
  // What frees space without a commit goes first, in case the disk is too full for one.
  if (const File no_backup = ledger.blobs.open_root(); no_backup.try_lock()) {
    remove_unheld(ledger, ledger.blobs.list());
  }
  if (keep_jobs)
    delete_old_jobs(ledger, system_clock::to_time_t(now) - std::llround(keep_jobs->count()));
  std::vector<std::string> unused;
  ledger.store.write(
      [&](Tables& tables) {
        unused = tables.holds.drop_uploads_before(system_clock::to_time_t(unused_since));
      },
      [&] { ledger.release(unused); });
  sweep_released(ledger);
}

}  // namespace hone::server
