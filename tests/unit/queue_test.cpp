#include <numeric>
#include <thread>

#include "tests/unit/queue_fixture.h"

namespace hone::server {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;

TEST_F(Queue, ARepeatedSubmissionIsOneJob) {
  v1::SubmitJobRequest first = request();
  first.set_request_id("once");
  const std::string name = queue().submit(first).name();
  restart();
  EXPECT_EQ(queue().submit(first).name(), name);
  first.mutable_job()->mutable_spec()->set_seed(1);
  EXPECT_THAT([&] { queue().submit(first); }, Throws(Code::kAlreadyExists, name));
  EXPECT_NE(queue().submit(request()).name(), queue().submit(request()).name());
}

TEST_F(Queue, InputsMustBeThereAndStayInTheirFolder) {
  const auto submit_with = [&](const std::function<void(v1::File&)>& edit) {
    return [=, this] {
      v1::SubmitJobRequest changed = request();
      edit(*changed.mutable_job()->mutable_inputs(0));
      queue().submit(changed);
    };
  };
  EXPECT_THAT(submit_with([](auto& file) { file.set_sha256(sha256("other")); }),
              Throws(Code::kFailedPrecondition, "has not been uploaded"));
  EXPECT_THAT(submit_with([](auto& file) { file.set_path("train_file/../../x"); }),
              Refuses("relative path"));
  EXPECT_THAT(submit_with([](auto& file) { file.set_path("test_file/x"); }),
              Refuses("under a key"));
  EXPECT_TRUE(queue().list({}, INT64_MAX, 10).empty());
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
      queue().submit(request([](auto& spec) { spec.add_worker_labels("there"); }));
  EXPECT_FALSE(claim("").has_job());
  EXPECT_THAT(elsewhere.obstacle(), HasSubstr("the label 'there'"));
  EXPECT_THAT(queue().get(on_gpu).obstacle(), HasSubstr("needs a cuda device"));
  EXPECT_THAT(queue().get(too_large).obstacle(), HasSubstr("needs 4.9 KiB"));

  EXPECT_EQ(claim("cpu").job().name(), job_name(here));
  EXPECT_FALSE(claim("cpu").has_job());
  EXPECT_EQ(claim("cuda:1", "workers/gpu").job().name(), job_name(on_gpu));
}

TEST_F(Queue, RepeatedCallsCountOnce) {
  const JobId id = enqueue();
  enqueue();
  const Claim first = claim("cpu", "workers/w", "same");
  EXPECT_EQ(claim("cpu", "workers/w", "same").lease().id(), first.lease().id());
  report(first, 0, {metrics(1), metrics(2)});
  report(first, 0, {metrics(1), metrics(2), metrics(3)});
  EXPECT_THAT([&] { report(first, 4, {metrics(5)}); }, Refuses("3 have been received"));
  EXPECT_THAT(logged_steps(id), ElementsAre(1, 2, 3));
  interrupt(first, Interruption::CRASHED);
  claim();
  interrupt(first, Interruption::CRASHED);
  EXPECT_EQ(queue().get(id).crashes(), 1);
  EXPECT_EQ(queue().get(id).state(), Job::RUNNING);
}

TEST_F(Queue, ASilentWorkerLosesTheJobAndThenChangesNothing) {
  const JobId id = enqueue();
  const Claim first = claim("cpu", "workers/w", "same");
  pass(9);
  report(first, 0, {metrics(1), checkpoint(first, 1), metrics(2)});
  pass(9);
  EXPECT_EQ(queue().get(id).state(), Job::RUNNING);
  pass(2);
  EXPECT_THAT(queue().get(id).state_reason(), HasSubstr("workers/w was silent"));

  // Not even the same worker with the same request gets the old lease back.
  const Claim second = claim("cpu", "workers/w", "same");
  EXPECT_EQ(second.job().attempt(), 2);
  EXPECT_EQ(second.checkpoint().step(), 1);
  EXPECT_THAT([&] { report(first, 0, {metrics(3)}); }, Throws(Code::kAborted));
  EXPECT_THAT([&] { upload("late", "late", first); }, Throws(Code::kAborted));
  EXPECT_THAT([&] { interrupt(first, Interruption::JOB_FAULT); }, Throws(Code::kAborted));
  EXPECT_EQ(queue().get(id).state(), Job::RUNNING);
  EXPECT_THAT(logged_steps(id), ElementsAre(1));
}

TEST_F(Queue, HeartbeatsAloneDoNotKeepAJob) {
  const JobId id = enqueue();
  const Claim running = claim();
  for (int beat = 1; beat <= 11; ++beat) {
    EXPECT_EQ(queue().get(id).state(), Job::RUNNING);
    pass(5);
    report(running, 0, {}, /*idle=*/beat != 3);
  }
  pass(0);
  EXPECT_EQ(queue().get(id).last_interruption().cause(), Interruption::STALLED);
}

TEST_F(Queue, AWorkerThatLeavesHandsBackAClaimThatItNeverHeardOf) {
  const JobId id = enqueue();
  claim();
  v1::AnnounceWorkerRequest goodbye;
  goodbye.mutable_worker()->set_name("workers/w");
  goodbye.set_leaving(true);
  dispatcher().announce(goodbye);
  EXPECT_EQ(queue().get(id).state(), Job::QUEUED);
  EXPECT_EQ(queue().get(id).crashes(), 0);
}

TEST_F(Queue, AHigherPriorityDisplacesOneJobAndOnlyIfItMust) {
  const auto with_priority = [&](int priority) {
    return enqueue([&](auto& spec) { spec.set_priority(priority); });
  };
  const auto is_leaving = [&](const Claim& running) {
    pass(0);
    return report(running) == Interruption::PREEMPTED;
  };
  with_priority(1);
  const Claim middle = claim("cpu", "workers/a");
  with_priority(0);
  const Claim low = claim("cpu", "workers/b");

  const JobId urgent = with_priority(5);
  EXPECT_FALSE(is_leaving(low)) << "the worker that prepared it has a free device";
  queue().drain("workers/w", true);
  EXPECT_TRUE(is_leaving(low));
  EXPECT_FALSE(is_leaving(middle));
  interrupt(low, Interruption::PREEMPTED);
  EXPECT_FALSE(is_leaving(middle));
  EXPECT_EQ(claim("cpu", "workers/b").job().name(), job_name(urgent));

  queue().drain("workers/w", false);
  with_priority(1);
  enqueue([](auto& spec) { spec.set_priority(9); }, /*min_device_bytes=*/5000);
  queue().drain("workers/w", true);
  EXPECT_FALSE(is_leaving(middle)) << "one is no higher, and the other would not fit";
}

TEST_F(Queue, RetentionKeepsTheNewestAndTheBestAndOneInterimCheckpoint) {
  const JobId id = enqueue([](auto& spec) { spec.set_save_total_limit(1); });
  const Claim running = claim();
  const auto save = [&](int step, bool interim, bool model_only = false) {
    v1::Event event = checkpoint(running, step);
    event.mutable_checkpoint()->set_best_step(1);
    event.mutable_checkpoint()->set_interim(interim);
    event.mutable_checkpoint()->set_model_only(model_only);
    report(running, step - 1, {event});
    return checkpoint_steps(id);
  };
  save(1, false);
  save(2, false);
  EXPECT_THAT(save(3, false), ElementsAre(1, 3));
  EXPECT_TRUE(holds(weights("jobs/1", 1)) && holds(weights("jobs/1", 3)) && holds("shared"));
  EXPECT_FALSE(holds(weights("jobs/1", 2)));
  EXPECT_THAT(save(4, true), ElementsAre(1, 3, 4));
  EXPECT_THAT(save(5, true), ElementsAre(1, 3, 5));
  EXPECT_THAT(save(6, false, /*model_only=*/true), ElementsAre(1, 5, 6));
  interrupt(running, Interruption::CRASHED);
  const Claim again = claim();
  EXPECT_EQ(again.checkpoint().step(), 5);
  succeed(again);
  EXPECT_THAT(checkpoint_steps(id), ElementsAre(1, 6));
}

TEST_F(Queue, AReportWithAMissingFileRecordsNothingAndDropsNothing) {
  const JobId id = enqueue([](auto& spec) { spec.set_save_total_limit(1); });
  const Claim running = claim();
  report(running, 0, {checkpoint(running, 1)});
  v1::Event lost = checkpoint(running, 2);
  lost.mutable_checkpoint()->mutable_files(0)->set_sha256(sha256("never sent"));
  EXPECT_THAT([&] { report(running, 1, {metrics(2), lost}); }, Throws(Code::kFailedPrecondition));
  EXPECT_THAT(logged_steps(id), ElementsAre());
  EXPECT_THAT(checkpoint_steps(id), ElementsAre(1));
}

TEST_F(Queue, AJobForAnyDeviceTakesACpuOnlyIfNoGpuCouldRunIt) {
  EXPECT_FALSE(claim("cuda:0", "workers/gpu").has_job());
  const JobId any = enqueue();
  const JobId on_cpu = enqueue([](auto& spec) { spec.set_backend("cpu"); });
  EXPECT_EQ(claim().job().name(), job_name(on_cpu));
  EXPECT_FALSE(claim().has_job());

  sweep_released(server());
  restart();
  EXPECT_FALSE(claim().has_job());
  pass(kLease + 1);
  EXPECT_EQ(claim().job().name(), job_name(any));
}

TEST_F(Queue, AUsersPriorityDisplacesTheirOwnJobAndNoOtherUsers) {
  const auto with_priority = [](int priority) {
    return [=](auto& spec) { spec.set_priority(priority); };
  };
  enqueue_as("ada");
  const Claim running = claim();
  enqueue_as("bob", with_priority(100));
  pass(1);
  EXPECT_EQ(report(running), Interruption::CAUSE_UNSPECIFIED);
  queue().act(2, &JobChange::cancel);
  enqueue_as("ada", with_priority(1));
  pass(1);
  EXPECT_EQ(report(running), Interruption::PREEMPTED);
}

TEST_F(Queue, ACheckpointCanBeDeletedUnlessTheJobWouldResumeFromIt) {
  const JobId id = enqueue();
  const Claim running = claim();
  report(running, 0, {checkpoint(running, 1)});
  report(running, 1, {checkpoint(running, 2)});
  const auto remove = [&](std::int64_t step) {
    queue().act(id, [&](JobChange& change) { change.remove_checkpoint(step); });
  };
  remove(1);
  EXPECT_THROW(remove(2), Error);
  EXPECT_THAT(checkpoint_steps(id), ElementsAre(2));
  EXPECT_FALSE(holds(weights(job_name(id), 1)));
}

TEST_F(Queue, TheSweeperTakesWhatIsUnusedButNothingDuringABackup) {
  const JobId id = enqueue();
  upload("unused", "unused");
  upload_all(
      server().blobs, {"", "", sha256("orphan")}, 6,
      [](std::int64_t) -> Chunks { return [] { return "orphan"; }; }, [](Tables&) {});
  BlobAccess blobs(server(), anyone_, "");
  blobs.write(sha256("half of it"), 10, 0, "half");
  blobs.pause();
  const auto now = std::chrono::system_clock::now();

  sweep_all(server(), now + 23h, {});
  EXPECT_TRUE(holds("unused") && holds("orphan"));
  EXPECT_EQ(blobs.status(sha256("half of it")).received_bytes(), 4);
  sweep_all(server(), now + 25h, Seconds(1));
  EXPECT_TRUE(holds("rows") && holds("orphan") && !holds("unused"));
  EXPECT_EQ(blobs.status(sha256("half of it")).received_bytes(), 0);

  queue().act(id, &JobChange::cancel);
  {
    const auto backup = server().store.keep_blobs();
    sweep_all(server(), now + 25h, Seconds(1));
    EXPECT_TRUE(queue().list({}, INT64_MAX, 10).empty());
    EXPECT_TRUE(holds("rows"));
  }
  // PostgreSQL lets go of a lock a moment after its connection has closed.
  for (const Stopwatch watch; holds("rows");) ASSERT_LT(watch.seconds(), 30);
}

TEST_F(Queue, WritesThatShareACommitFailAlone) {
  constexpr int kThreads = 8;
  constexpr int kSteps = 40;
  std::vector<Claim> claims;
  for (int i = 0; i < kThreads; ++i) {
    enqueue();
    claims.push_back(claim());
  }
  v1::Event forbidden;
  forbidden.mutable_resumed();
  std::vector<std::jthread> threads;
  threads.reserve(kThreads);
  for (const Claim& running : claims) {
    threads.emplace_back([&] {
      for (int step = 1; step <= kSteps; ++step) {
        EXPECT_THAT([&] { report(running, step - 1, {metrics(-1), forbidden}); },
                    Refuses("only the server"));
        report(running, step - 1, {metrics(step)});
      }
    });
  }
  threads.clear();
  std::vector<std::int64_t> all(kSteps);
  std::iota(all.begin(), all.end(), 1);
  for (JobId id = 1; id <= kThreads; ++id) EXPECT_EQ(logged_steps(id), all);
}

}  // namespace
}  // namespace hone::server
