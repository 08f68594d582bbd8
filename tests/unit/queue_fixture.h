#pragma once

#include <deque>

#include "common/base/hash.h"
#include "common/base/text.h"
#include "server/admin/admin.h"
#include "server/service/blob_access.h"
#include "server/service/dispatcher.h"
#include "server/service/job_queue.h"
#include "server/service/sweeper.h"
#include "server/sql/postgres.h"
#include "tests/unit/expect_error.h"

namespace hone::server {

using v1::Interruption;
using v1::Job;
using Claim = v1::ClaimJobResponse;

// An empty place for a service. With HONE_TEST_DATABASE and HONE_TEST_BLOB_STORE, it is in those.
inline Location fresh_location(const fs::path& folder) {
  Location location{folder, environment("HONE_TEST_DATABASE").value_or("")};
  if (!location.database.empty())
    Postgres(location.database).run_script("DROP SCHEMA public CASCADE; CREATE SCHEMA public");
  if (const auto bucket = environment("HONE_TEST_BLOB_STORE"))
    location.blob_store = *bucket + "/" + random_id();
  return location;
}

// A service without its network, whose clock the test moves. It has two servers if its engines
// allow, and those take turns at the calls. It is audited at the end.
class Queue : public testing::Test {
 protected:
  using Edit = std::function<void(v1::JobSpec&)>;

  static constexpr double kLease = 10;
  static constexpr double kStall = 35;
  static constexpr int kMostCrashes = 3;

  Queue() { restart(); }
  void TearDown() override { EXPECT_THAT(audit(location_), testing::IsEmpty()); }

  void restart() {
    servers_.clear();
    for (int count = location_.database.empty() || location_.blob_store.empty() ? 1 : 2; count > 0;
         --count) {
      servers_.emplace_back(location_,
                            Options{.lease = Seconds(kLease),
                                    .stall = Seconds(kStall),
                                    .most_crashes = kMostCrashes,
                                    .clock = [this, count] { return now_ + Seconds(1000 * count); },
                                    .store_clock = [this](Tables&) { return now_ + Seconds(1); }});
    }
  }

  // The next one, once it knows what the last has heard.
  ServerState& server() {
    if (servers_.size() == 1) return servers_.front();
    servers_[turn_++ % 2].share();
    ServerState& next = servers_[turn_ % 2];
    next.share();
    return next;
  }

  void pass(double seconds) {
    do {
      now_ += Seconds(std::min(seconds, kLease / 4));
      for (ServerState& each : servers_) each.share();
      seconds -= kLease / 4;
    } while (seconds > 0);
    end_faulty_leases(server());
    make_room(server());
  }

  JobQueue queue() { return {server(), anyone_}; }
  Dispatcher dispatcher() { return {server(), anyone_}; }

  v1::File upload(const std::string& path, const std::string& content, const Claim& under = {}) {
    v1::File file;
    file.set_path(path);
    file.set_sha256(sha256(content));
    file.set_size_bytes(std::ssize(content));
    BlobAccess(server(), anyone_, under.lease().id())
        .write(file.sha256(), file.size_bytes(), 0, content);
    return file;
  }
  bool holds(const std::string& content) {
    sweep_released(server());
    return std::ranges::count(server().blobs.list(), sha256(content)) > 0;
  }

  v1::SubmitJobRequest request(const Edit& edit = [](auto&) {}) {
    v1::SubmitJobRequest request;
    v1::JobSpec& spec = *request.mutable_job()->mutable_spec();
    spec.set_model_name_or_path("owner/model");
    spec.set_train_file("rows.jsonl");
    edit(spec);
    *request.mutable_job()->add_inputs() = upload("train_file/rows.jsonl", "rows");
    return request;
  }

  // Without a device, a claim to prepare.
  Claim claim(const std::string& device = "cpu", const std::string& worker = "workers/w",
              const std::string& request_id = random_id()) {
    v1::ClaimJobRequest request;
    request.set_request_id(request_id);
    request.mutable_worker()->set_name(worker);
    request.mutable_worker()->add_labels("here");
    v1::Device& offered = *request.mutable_worker()->add_devices();
    offered.set_id(device.empty() ? "cpu" : device);
    offered.set_memory_bytes(1000);
    if (!device.empty()) *request.mutable_device() = offered;
    return dispatcher().claim(request).response;
  }

  void succeed(const Claim& claim, std::int64_t min_device_bytes = 0) {
    v1::FinishLeaseRequest request;
    *request.mutable_lease() = claim.lease();
    *request.add_files() = upload("made", "made", claim);
    request.mutable_summary()->set_min_device_bytes(min_device_bytes);
    request.mutable_summary()->set_total_steps(100);
    dispatcher().finish(request);
  }
  void interrupt(const Claim& claim, Interruption::Cause cause) {
    v1::FinishLeaseRequest request;
    *request.mutable_lease() = claim.lease();
    *request.mutable_interruption() = interruption(cause, "because");
    dispatcher().finish(request);
  }

  JobId enqueue(const Edit& edit = [](auto&) {}, std::int64_t min_device_bytes = 0) {
    const JobId id = job_id(queue().submit(request(edit)).name());
    succeed(claim(""), min_device_bytes);
    return id;
  }

  // The test's workers claim as anyone.
  JobId enqueue_as(const std::string& user, const Edit& edit = [](auto&) {}) {
    anyone_.set_role(v1::Token::USER);
    anyone_.set_user(user);
    const JobId id = job_id(queue().submit(request(edit)).name());
    anyone_.Clear();
    succeed(claim(""));
    return id;
  }

  // Returns whether, and why, the worker is to leave.
  Interruption::Cause report(const Claim& claim, std::int64_t first_index = 0,
                             const std::vector<v1::Event>& events = {}, bool idle = false) {
    v1::ReportProgressRequest request;
    *request.mutable_lease() = claim.lease();
    request.set_first_index(first_index);
    request.mutable_events()->Add(events.begin(), events.end());
    request.set_idle(idle);
    return dispatcher().report(request).stopping();
  }

  static v1::Event metrics(std::int64_t step) {
    v1::Event event;
    event.mutable_metrics()->set_step(step);
    return event;
  }

  static std::string weights(const std::string& job, std::int64_t step) {
    return fmt::format("weights of {} at {}", job, step);
  }
  v1::Event checkpoint(const Claim& claim, std::int64_t step) {
    v1::Event event;
    event.mutable_checkpoint()->set_step(step);
    *event.mutable_checkpoint()->add_files() =
        upload("weights", weights(claim.job().name(), step), claim);
    *event.mutable_checkpoint()->add_files() = upload("config", "shared", claim);
    return event;
  }

  std::vector<std::int64_t> checkpoint_steps(JobId id) {
    std::vector<std::int64_t> steps;
    for (const v1::Checkpoint& kept : queue().checkpoints(id, -1, -1)) steps.push_back(kept.step());
    return steps;
  }

  // Each step once.
  std::vector<std::int64_t> logged_steps(JobId id) {
    std::vector<v1::Event> events;
    for (bool done = false; !done;) {
      const JobQueue::Log log = queue().read_log(id, std::ssize(events));
      events.insert(events.end(), log.response.events().begin(), log.response.events().end());
      done = log.is_complete;
    }
    drop_superseded(events);
    std::vector<std::int64_t> steps;
    for (const v1::Event& event : events) {
      if (event.has_metrics()) steps.push_back(event.metrics().step());
    }
    return steps;
  }

  TemporaryFolder folder_;
  Caller anyone_;
  Seconds now_{0};
  Location location_ = fresh_location(folder_.path());
  std::deque<ServerState> servers_;
  std::atomic<int> turn_ = 0;
};

}  // namespace hone::server
