#include "server/service/sweeper.h"

#include <spdlog/spdlog.h>

#include "common/base/text.h"
#include "server/service/chat_sessions.h"
#include "server/service/user_files.h"

namespace hone::server {
namespace {

void remove_released(ServerState& server) {
  while (server.blobs.remove_released()) continue;
}

void fail_damaged_jobs(ServerState& server) {
  for (const JobId id : server.store.damaged.take()) {
    std::optional<JobRecord> record;
    bool was_alive = false;
    server.store.write([&](Tables& tables) {
      record = tables.jobs.find(id);
      was_alive = record && record->damaged() && tables.jobs.take_out_of_line(id);
    });
    if (!was_alive) continue;
    spdlog::error("{}", record->job().state_reason());
    server.fleet.track(*record);
    server.bus.publish(topic::kWaitingJobs);
  }
}

// A restart must know which workers are drained, and whether to wait for a GPU.
void record_workers(ServerState& server) {
  const std::vector<std::string> gone = server.fleet.take_gone_drained();
  const std::vector<std::string> with_gpus = server.fleet.gpu_workers();
  const auto recorded =
      server.store.read([](Tables& tables) { return tables.fleet.gpu_workers(); });
  if (gone.empty() && recorded == with_gpus) return;
  server.store.write([&](Tables& tables) {
    for (const std::string& name : gone) tables.fleet.set_drained(name, false);
    tables.fleet.set_gpu_workers(with_gpus);
  });
  server.bus.publish(topic::kWaitingJobs);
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

// The blobs come last, so that a bucket that is away holds up nothing else.
void sweep_released(ServerState& server) {
  std::exception_ptr failure;
  try {
    fail_damaged_jobs(server);
    sweep_chats(server);
    record_workers(server);
  } catch (const Error&) {
    // A disk that is too full for these needs the rest all the more.
    failure = std::current_exception();
  }
  server.blobs.drop_uploads({});
  remove_released(server);
  if (failure) std::rethrow_exception(failure);
}

void sweep_all(ServerState& server, std::chrono::system_clock::time_point now,
               std::optional<Seconds> keep_jobs) {
  using std::chrono::system_clock;
  const system_clock::time_point unused_since = now - kUnusedUploadsLast;
  server.blobs.drop_uploads(unused_since);
  remove_released(server);
  server.store.note([&](Tables& tables) {
    tables.scorers.drop_lapsed_for(kUnusedUploadsLast);
    tables.fleet.drop_offers_before(server.options.store_clock(tables) - 10 * server.options.lease);
  });
  sweep_expired_files(server, system_clock::to_time_t(now));
  if (keep_jobs)
    delete_old_jobs(server, system_clock::to_time_t(now) - std::llround(keep_jobs->count()));
  server.store.write([&](Tables& tables) {
    tables.references.drop_uploads_before(system_clock::to_time_t(unused_since));
  });
  sweep_released(server);
}

void warn_of_unknown_blobs(Store& store, Blobs& blobs) {
  // A blob is recorded before it appears.
  const std::vector<std::string> stored = blobs.list();
  const auto known = store.read([](Tables& tables) { return tables.references.all_known(); });
  std::vector<std::string> unknown;
  std::ranges::set_difference(stored, known, std::back_inserter(unknown));
  if (unknown.empty()) return;
  spdlog::warn(
      "the database knows nothing of {} in {}, such as {}; if it is an older copy, jobs are "
      "missing from it. Such files are never deleted",
      counted(std::ssize(unknown), "file"), blobs.name(), unknown.front());
}

}  // namespace hone::server
