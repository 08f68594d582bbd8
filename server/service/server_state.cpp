#include "server/service/server_state.h"

#include <spdlog/spdlog.h>

#include "common/base/error.h"
#include "common/base/proto_json.h"
#include "common/base/text.h"
#include "server/bus/postgres_bus.h"

namespace hone::server {

namespace {

Location checked(Location location) {
  check_location(location);
  return location;
}

std::unique_ptr<Bus> open_bus(const Location& location) {
  if (location.database.empty()) return std::make_unique<Bus>();
  return std::make_unique<PostgresBus>(location.database);
}

}  // namespace

ServerState::ServerState(Location where, Options given)
    : location(checked(std::move(where))),
      options(std::move(given)),
      secret_key(options.secret_key_file.value_or(location.folder / kSecretKeyFile)),
      engines_(location, secret_key),
      bus_(open_bus(location)) {
  store.read([&](Tables& tables) {
    if (tables.settings.get(setting::kMigration) == setting::kUnfinished) {
      fail(Code::kFailedPrecondition,
           "a migration into {} has not ended; run `hone-server migrate` again",
           tables.database.name());
    }
    for (const JobRecord& record : tables.jobs.leased()) fleet.track(record);
    fleet.set_draining(tables.fleet.drained());
    for (const std::string& name : tables.fleet.gpu_workers()) fleet.await_gpu_worker(name);
  });
  share();
}

void ServerState::exchange(FleetNews news) {
  Seconds ahead{0};
  store.note([&](Tables& tables) {
    const Seconds now = options.store_clock(tables);
    ahead = now - options.clock();
    FleetNews told = news;
    told.shift(ahead);
    tables.fleet.tell(told, now - 2 * options.lease);
    tables.fleet.put_server(id_, now, secret_key.mark());
  });
  // What another server tells later than that is made good by the next sign of life.
  const Seconds since =
      has_learnt_all_ ? last_shared_.load() + ahead - 2 * sharing_interval() : Seconds(0);
  std::map<JobId, std::string> leases;
  store.read([&](Tables& tables) {
    news = tables.fleet.news_since(since);
    leases = tables.jobs.packed_outlines();
    fleet.set_draining(tables.fleet.drained());
  });
  news.shift(-ahead);
  fleet.learn(news);
  fleet.learn_leases(leases);
  tokens.reload();
  has_learnt_all_ = true;
}

// Whoever could not reach the store, or was itself suspended, cannot know who has tried to report.
void ServerState::share() {
  const std::lock_guard lock(sharing_);
  FleetNews news = fleet.take_news();
  try {
    if (store.is_shared()) exchange(std::move(news));
  } catch (const Error&) {
    fleet.renew_all();
    has_failed_to_share_ = true;
    throw;
  }
  const bool was_away = has_failed_to_share_.exchange(false);
  if (was_away) spdlog::info("the database is back");
  if (was_away || !is_in_touch()) fleet.renew_all();
  last_shared_ = options.clock();
}

bool ServerState::is_in_touch() const {
  return options.clock() - last_shared_.load() <= options.lease * 0.4;
}

bool ServerState::has_fresh_view() const {
  return !has_failed_to_share_ && options.clock() - last_shared_.load() <= 1.5 * sharing_interval();
}

bool ServerState::is_unanswered() const {
  return store.is_shared() && options.clock() - last_shared_.load() > Seconds(5);
}

void ServerState::hear_of_lease(Tables& tables, const JobRecord& record) {
  if (!store.is_shared()) return;
  fleet.track(record);
  FleetNews news = tables.fleet.news_of_lease(record.lease_id());
  const Seconds now = options.store_clock(tables);
  news.shift(options.clock() - now);
  fleet.learn(news);
}

void ServerState::leave() {
  share();
  if (store.is_shared()) store.note([&](Tables& tables) { tables.fleet.remove_server(id_); });
}

std::string ServerState::obstacle() {
  if (has_failed_to_share_ || is_unanswered())
    return "the server's database is away, and its log says why";
  return blobs.is_away() ? "the server's bucket is away, and its log says why" : store.obstacle();
}

bool ServerState::shares_key() {
  return !store.is_shared() || !store.read([&](Tables& tables) {
    return tables.fleet.has_other_key(secret_key.mark(),
                                      options.store_clock(tables) - options.lease);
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
        change.reset();
        changed = false;
        before = find(tables);
        if (!before) return;
        edit(change.emplace(tables, blobs, *before));
        const bool edited = !change->effects().events.empty() ||
                            canonical_bytes(change->record()) != canonical_bytes(*before);
        if (edited) tables.jobs.update(change->record(), &*before);
        changed = edited || change->effects().deleted;
      },
      [&] {
        if (changed) announce(*before, *change);
      });
  return change ? std::optional(std::move(*change).take_record()) : std::nullopt;
}

void ServerState::announce(const JobRecord& before, const JobChange& change) {
  const v1::Job& job = change.record().job();
  fleet.track(change.record());
  options.observer({before.job().state(), before.job().step(), job, change.effects().events});
  bus.publish(job_id(job.name()));
  const bool waits = job.state() == v1::Job::PREPARING || job.state() == v1::Job::QUEUED;
  // The devices that were held for it are waiting for their ranks.
  const bool has_gathered = before.replicas().empty() && !change.record().replicas().empty();
  // Its owner's next job may have waited for their cap.
  const bool has_freed =
      before.job().state() == v1::Job::RUNNING && job.state() != v1::Job::RUNNING;
  if (has_gathered || has_freed || (waits && change.record().lease_id().empty()))
    bus.publish(topic::kWaitingJobs);
}

void ServerState::require_room(Tables& tables, const std::string& user, std::int64_t more) const {
  const std::int64_t used = tables.references.bytes_of(user) + blobs.reserved_bytes(tables, user);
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
