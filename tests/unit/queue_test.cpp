#include "common/hash.h"
#include "server/job_queue.h"
#include "tests/unit/expect_error.h"

namespace hone::server {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using v1::Job;
using Claim = v1::ClaimJobResponse;
using Outcome = v1::FinishLeaseRequest;
using Edit = std::function<void(v1::JobSpec&)>;

class Queue : public testing::Test {
 protected:
  Queue() { restart(); }

  void restart() {
    queue_.emplace(
        folder_.path() / "hone.db", blobs_,
        JobQueue::Options{.lease = JobQueue::Seconds(10), .clock = [this] { return now_; }});
  }

  void pass(double seconds) {
    now_ += JobQueue::Seconds(seconds);
    queue_->expire_leases();
  }

  v1::File upload(const std::string& path, const std::string& content) {
    v1::File file;
    file.set_path(path);
    file.set_sha256(sha256(content));
    file.set_size_bytes(std::ssize(content));
    blobs_.write(file.sha256(), file.size_bytes(), 0, content);
    return file;
  }
  bool holds(const std::string& content) { return blobs_.status(sha256(content)).complete; }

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
  Claim claim(const std::string& device = "cpu", const std::string& request_id = random_id()) {
    v1::ClaimJobRequest request;
    request.set_request_id(request_id);
    request.mutable_worker()->set_name("workers/w");
    request.mutable_worker()->add_labels("here");
    v1::Device& offered = *request.mutable_worker()->add_devices();
    offered.set_id(device.empty() ? "cpu" : device);
    offered.set_memory_bytes(1000);
    if (!device.empty()) *request.mutable_device() = offered;
    return queue_->claim(request);
  }

  void finish(const Claim& claim, Outcome::Outcome outcome, std::int64_t min_device_bytes = 0) {
    Outcome request;
    *request.mutable_lease() = claim.lease();
    request.set_outcome(outcome);
    request.set_reason("because");
    request.mutable_summary()->set_min_device_bytes(min_device_bytes);
    queue_->finish(request);
  }

  JobId enqueue(const Edit& edit = [](auto&) {}, std::int64_t min_device_bytes = 0) {
    const JobId id = job_id(queue_->submit(request(edit)).name());
    finish(claim(""), Outcome::SUCCEEDED, min_device_bytes);
    return id;
  }

  void report(const Claim& claim, std::int64_t first_index, const std::vector<v1::Event>& events) {
    v1::ReportProgressRequest request;
    *request.mutable_lease() = claim.lease();
    request.set_first_index(first_index);
    request.mutable_events()->Add(events.begin(), events.end());
    queue_->report(request);
  }

  static v1::Event metrics(std::int64_t step) {
    v1::Event event;
    event.mutable_metrics()->set_step(step);
    return event;
  }

  v1::Event checkpoint(std::int64_t step, std::int64_t best_step = 0) {
    v1::Event event;
    event.mutable_checkpoint()->set_step(step);
    event.mutable_checkpoint()->set_best_step(best_step);
    *event.mutable_checkpoint()->add_files() = upload("weights", fmt::format("weights {}", step));
    *event.mutable_checkpoint()->add_files() = upload("config", "shared");
    return event;
  }

  std::vector<std::int64_t> logged_steps(JobId id) {
    std::vector<std::int64_t> steps;
    const v1::WatchJobResponse log = queue_->read_log(id, 0, 100);
    for (std::int64_t sequence = 1; const v1::Event& event : log.events()) {
      EXPECT_EQ(event.sequence(), sequence++);
      if (event.has_metrics()) steps.push_back(event.metrics().step());
    }
    return steps;
  }

  TemporaryFolder folder_;
  BlobStore blobs_{folder_.path() / "blobs"};
  JobQueue::Seconds now_{0};
  std::optional<JobQueue> queue_;
};

TEST_F(Queue, ARepeatedSubmissionIsOneJob) {
  v1::SubmitJobRequest first = request();
  first.set_request_id("once");
  const std::string name = queue_->submit(first).name();
  restart();
  EXPECT_EQ(queue_->submit(first).name(), name);
  first.mutable_job()->mutable_spec()->set_seed(1);
  EXPECT_THAT([&] { queue_->submit(first); }, Throws(Code::kAlreadyExists, name));
  EXPECT_NE(queue_->submit(request()).name(), queue_->submit(request()).name());
}

TEST_F(Queue, InputsMustBeThereAndStayInTheirFolder) {
  const auto submit_with = [&](const std::function<void(v1::File&)>& edit) {
    return [=, this] {
      v1::SubmitJobRequest changed = request();
      edit(*changed.mutable_job()->mutable_inputs(0));
      queue_->submit(changed);
    };
  };
  EXPECT_THAT(submit_with([](auto& file) { file.set_sha256(sha256("other")); }),
              Throws(Code::kFailedPrecondition, "has not been uploaded"));
  EXPECT_THAT(submit_with([](auto& file) { file.set_path("train_file/../../x"); }),
              Refuses("relative path"));
  EXPECT_THAT(submit_with([](auto& file) { file.set_path("test_file/x"); }),
              Refuses("under a key"));
  EXPECT_TRUE(queue_->list(INT64_MAX, 10).empty());
}

TEST_F(Queue, JobsGoByPriorityAndThenAge) {
  for (const int priority : {0, 5, -1, 5, 0})
    enqueue([&](auto& spec) { spec.set_priority(priority); });
  std::vector<JobId> order;
  for (Claim next; (next = claim()).has_job();) order.push_back(job_id(next.job().name()));
  EXPECT_THAT(order, ElementsAre(2, 4, 1, 5, 3));
}

TEST_F(Queue, AJobWaitsForAWorkerThatCanRunItAndSaysWhy) {
  const JobId on_gpu = enqueue([](auto& spec) { spec.set_backend("cuda"); });
  const JobId too_large = enqueue([](auto&) {}, 5000);
  const JobId here = enqueue([](auto& spec) { spec.add_worker_labels("here"); });
  const Job elsewhere =
      queue_->submit(request([](auto& spec) { spec.add_worker_labels("there"); }));
  EXPECT_FALSE(claim("").has_job());
  EXPECT_THAT(elsewhere.obstacle(), HasSubstr("the label 'there'"));
  EXPECT_THAT(queue_->get(on_gpu).obstacle(), HasSubstr("needs a cuda device"));
  EXPECT_THAT(queue_->get(too_large).obstacle(), HasSubstr("need 4.9 KiB"));

  EXPECT_EQ(claim("cpu").job().name(), job_name(here));
  EXPECT_FALSE(claim("cpu").has_job());
  EXPECT_EQ(claim("cuda:1").job().name(), job_name(on_gpu));
}

TEST_F(Queue, RepeatedClaimsAndReportsCountOnce) {
  const JobId id = enqueue();
  enqueue();
  const Claim first = claim("cpu", "same");
  EXPECT_EQ(claim("cpu", "same").job().name(), first.job().name());
  report(first, 0, {metrics(1), metrics(2)});
  report(first, 0, {metrics(1), metrics(2), metrics(3)});
  EXPECT_THAT([&] { report(first, 4, {metrics(5)}); }, Refuses("3 have been received"));
  EXPECT_THAT(logged_steps(id), ElementsAre(1, 2, 3));
  EXPECT_EQ(queue_->get(id).attempt(), 1);
}

TEST_F(Queue, ASilentWorkerLosesTheJobAndThenChangesNothing) {
  const JobId id = enqueue();
  const Claim first = claim();
  pass(9);
  report(first, 0, {metrics(1), checkpoint(1), metrics(2)});
  pass(9);
  EXPECT_EQ(queue_->get(id).state(), Job::RUNNING);
  pass(2);
  EXPECT_THAT(queue_->get(id).state_reason(), HasSubstr("workers/w was silent"));

  const Claim second = claim();
  EXPECT_EQ(second.job().attempt(), 2);
  EXPECT_EQ(second.checkpoint().step(), 1);
  EXPECT_EQ(queue_->read_log(id, 0, 100).events().rbegin()->resumed().step(), 1);
  EXPECT_THAT([&] { report(first, 3, {metrics(3)}); }, Throws(Code::kAborted));
  EXPECT_THAT([&] { finish(first, Outcome::FAILED); }, Throws(Code::kAborted));
  EXPECT_EQ(queue_->get(id).state(), Job::RUNNING);
}

TEST_F(Queue, ARestartRenewsLeases) {
  const JobId id = enqueue();
  claim();
  now_ += JobQueue::Seconds(100);
  restart();
  pass(9);
  EXPECT_EQ(queue_->get(id).state(), Job::RUNNING);
  pass(2);
  EXPECT_EQ(queue_->get(id).state(), Job::QUEUED);
}

TEST_F(Queue, CrashesAreBoundedButReleasesAreFree) {
  const JobId id = enqueue();
  for (int i = 0; i < 5; ++i) finish(claim(), Outcome::RELEASED);
  for (int i = 0; i < 3; ++i) finish(claim(), Outcome::CRASHED);
  EXPECT_EQ(queue_->get(id).state(), Job::FAILED);
  EXPECT_EQ(queue_->get(id).state_reason(), "because (gave up after 3 tries)");
}

TEST_F(Queue, CancellingEndsTheLeaseButNotAFinishedJob) {
  const JobId id = enqueue();
  const Claim running = claim();
  EXPECT_EQ(queue_->cancel(id).state(), Job::CANCELLED);
  EXPECT_EQ(queue_->cancel(id).state(), Job::CANCELLED);
  EXPECT_THAT([&] { report(running, 0, {}); }, Throws(Code::kAborted, "CANCELLED"));

  const JobId done = enqueue();
  finish(claim(), Outcome::SUCCEEDED);
  EXPECT_THAT([&] { queue_->cancel(done); }, Throws(Code::kFailedPrecondition, "it is SUCCEEDED"));
}

TEST_F(Queue, RetentionFreesOnlyBlobsThatNothingNeeds) {
  const JobId id = enqueue([](auto& spec) { spec.set_save_total_limit(1); });
  const Claim running = claim();
  for (const int step : {1, 2, 3}) report(running, step - 1, {checkpoint(step, /*best_step=*/1)});
  EXPECT_EQ(queue_->checkpoints(id, -1, 10).size(), 2);
  EXPECT_TRUE(holds("weights 1") && holds("weights 3") && holds("shared"));
  EXPECT_FALSE(holds("weights 2"));

  enqueue();
  v1::ReserveFilesRequest reservation;
  *reservation.mutable_lease() = claim().lease();
  *reservation.add_files() = upload("weights", "weights 3");
  queue_->reserve(reservation);
  report(running, 3, {checkpoint(4, 1)});
  EXPECT_TRUE(holds("weights 3"));
}

TEST_F(Queue, AReportWithAMissingFileRecordsNothing) {
  const JobId id = enqueue();
  const Claim running = claim();
  const v1::Event lost = checkpoint(1);
  blobs_.remove(sha256("weights 1"));
  EXPECT_THAT([&] { report(running, 0, {metrics(1), lost}); }, Throws(Code::kFailedPrecondition));
  EXPECT_THAT(logged_steps(id), ElementsAre());
}

}  // namespace
}  // namespace hone::server
