#include "bench/server/stored_jobs.h"

#include "server/service/blob_access.h"
#include "server/service/job_queue.h"
#include "server/sql/postgres.h"

namespace hone::bench {
namespace {

using namespace server;

constexpr std::int64_t kUsers = 10;
constexpr std::int64_t kLabels = 20;
constexpr std::int64_t kOriginals = 2 * kUsers * kLabels;

JobRecord submit_original(ServerState& server, std::int64_t number) {
  Caller user;
  user.set_user(fmt::format("user-{}", number / 2 % kUsers));
  v1::SubmitJobRequest request;
  request.set_request_id(random_id());
  v1::File& rows = *request.mutable_job()->add_inputs();
  rows.set_path("train_file/rows");
  rows.set_sha256(sha256("[]"));
  rows.set_size_bytes(2);
  BlobAccess(server, user, "").write(rows.sha256(), 2, 0, "[]");
  v1::JobSpec& spec = *request.mutable_job()->mutable_spec();
  spec.set_model_name_or_path("owner/model");
  spec.set_train_file("rows");
  spec.add_worker_labels(fmt::format("absent-{}", number / 2 / kUsers));
  spec.set_priority(1);
  const JobQueue queue(server, user);
  const JobId id = job_id(queue.submit(request).name());
  if (number % 2 == 0) queue.act(id, &JobChange::cancel);
  return *server.store.read([&](Tables& tables) { return tables.jobs.find(id); });
}

void store_copy(Database& database, JobRecord record, JobId id) {
  const JobId original = job_id(record.job().name());
  record.mutable_job()->set_name(job_name(id));
  const char* columns =
      "state, priority, shared_priority, kind, ranks, end_time, submitted_bytes, owner, needs, "
      "model, metadata";
  database.run(fmt::format("INSERT INTO jobs (id, request_id, record, {0}) "
                           "SELECT ?, owner || ' ' || ?, ?, {0} FROM jobs WHERE id = ?",
                           columns),
               id, random_id(), record, original);
  database.run("INSERT INTO events SELECT ?, sequence, event FROM events WHERE job = ?", id,
               original);
  database.run(
      R"(INSERT INTO holds SELECT ?, part, "user", sha256, size, time FROM holds WHERE job = ?)",
      id, original);
}

}  // namespace

// The first few are submitted, and the rest are copies of their rows.
void store_jobs(const Location& location, std::int64_t count) {
  make_folder(location.folder);
  ServerState server(location, {});
  const auto last_id = [&] {
    return server.store.read([](Tables& tables) { return tables.jobs.last_id(); });
  };
  if (last_id() >= count) return;
  std::vector<JobRecord> originals;
  for (const std::int64_t wanted = std::min(kOriginals, count - last_id());
       std::ssize(originals) < wanted;)
    originals.push_back(submit_original(server, std::ssize(originals)));
  for (JobId first = last_id() + 1; first <= count; first += kOriginals) {
    server.store.write([&](Tables& tables) {
      const JobId end = std::min(first + kOriginals, count + 1);
      for (JobId id = first; id < end; ++id) store_copy(tables.database, originals[id - first], id);
      tables.database.set_last_id("jobs", end - 1);
    });
  }
  // As a database that had grown over time would be.
  if (server.store.is_shared()) Postgres(location.database).run_script("VACUUM ANALYZE");
  server.leave();
}

}  // namespace hone::bench
