// Seeded random operations on the server, beside a model that is too simple to be wrong.
#include <iostream>
#include <random>
#include <set>

#include "tests/unit/queue_fixture.h"

namespace hone::server {
namespace {

struct ModelJob {
  int priority;
  Job::State state = Job::PREPARING;
  bool prepared = false;
  bool pausing = false;
  int attempt = 0;
  int crashes = 0;
  // Empty when no worker holds it.
  std::string lease;
  double heard = 0;
  std::int64_t events = 0;
  std::vector<std::int64_t> steps;
  std::vector<std::int64_t> checkpoints;

  bool rests() const { return state == Job::PAUSED || is_final(state); }
  void become(Job::State next) {
    state = next;
    pausing = false;
    lease.clear();
  }
  void wait_again() { become(pausing ? Job::PAUSED : (prepared ? Job::QUEUED : Job::PREPARING)); }
};

class RandomOperations : public Queue, public testing::WithParamInterface<int> {
 protected:
  int below(std::size_t bound) { return static_cast<int>(random_() % bound); }

  // Runs the call, which must fail with that code or else succeed. Returns whether it is to
  // succeed.
  static bool expect(std::optional<Code> failure, const std::function<void()>& call) {
    if (failure) {
      EXPECT_THAT(call, Throws(*failure));
    } else {
      call();
    }
    return !failure;
  }

  void submit() {
    const int priority = below(3);
    const Job job = queue().submit(request([&](auto& spec) {
      spec.set_priority(priority);
      spec.set_save_total_limit(2);
    }));
    // After a crash, PostgreSQL skips the ids that it may have given out.
    if (std::exchange(has_crashed_, false)) last_id_ = std::max(last_id_, job_id(job.name()) - 1);
    EXPECT_EQ(job_id(job.name()), ++last_id_);
    jobs_[last_id_] = {priority};
  }

  void take() {
    const bool runs = below(2) == 0;
    JobId best = 0;
    for (const auto& [id, job] : jobs_) {
      const bool waits = job.lease.empty() && job.state == (runs ? Job::QUEUED : Job::PREPARING);
      if (waits && (best == 0 || job.priority > jobs_[best].priority)) best = id;
    }
    const Claim got = claim(runs ? "cpu" : "");
    ASSERT_EQ(got.job().name(), best == 0 ? "" : job_name(best));
    if (best == 0) return;
    claims_.push_back(got);
    ModelJob& job = jobs_[best];
    job.lease = got.lease().id();
    job.heard = now_.count();
    job.events = 0;
    if (!runs) return;
    job.state = Job::RUNNING;
    ++job.attempt;
    job.steps.resize(job.checkpoints.empty() ? 0 : job.checkpoints.back());
    EXPECT_EQ(got.checkpoint().step(), std::ssize(job.steps));
  }

  void crash(ModelJob& job) {
    ++job.crashes < kMostCrashes ? job.wait_again() : job.become(Job::FAILED);
  }

  void train(const Claim& held, ModelJob& job) {
    const std::int64_t step = std::ssize(job.steps) + 1;
    std::vector<v1::Event> events = {metrics(step)};
    if (below(2) == 0) events.push_back(checkpoint(held, step));
    for (int repeat = below(2); repeat >= 0; --repeat) {
      EXPECT_EQ(report(held, job.events, events) == Interruption::PAUSED, job.pausing);
    }
    job.heard = now_.count();
    job.events += std::ssize(events);
    job.steps.push_back(step);
    if (events.size() > 1) job.checkpoints.push_back(step);
    if (job.checkpoints.size() > 2) job.checkpoints.erase(job.checkpoints.begin());
  }

  // Under one of the latest leases, which may have ended.
  void work() {
    if (claims_.empty()) return;
    const Claim held =
        claims_[claims_.size() - 1 - below(std::min<std::size_t>(claims_.size(), 5))];
    const auto found = jobs_.find(job_id(held.job().name()));
    if (found == jobs_.end() || found->second.lease != held.lease().id()) {
      expect(Code::kAborted, [&] { report(held, 0, {metrics(999)}); });
      const bool is_repeat =
          found != jobs_.end() && last_finished_[found->first] == held.lease().id();
      expect(is_repeat ? std::nullopt : std::optional(Code::kAborted),
             [&] { interrupt(held, Interruption::JOB_FAULT); });
      return;
    }
    ModelJob& job = found->second;
    const int choice = below(job.state == Job::RUNNING ? 24 : 7);
    if (choice >= 7) return train(held, job);
    last_finished_[found->first] = job.lease;
    if (choice == 0) {
      interrupt(held, Interruption::JOB_FAULT);
      job.become(Job::FAILED);
    } else if (choice == 1) {
      interrupt(held, Interruption::WORKER_STOPPED);
      job.wait_again();
    } else if (choice <= 3) {
      interrupt(held, Interruption::CRASHED);
      crash(job);
    } else {
      succeed(held);
      if (!job.prepared) job.crashes = 0;
      job.become(std::exchange(job.prepared, true) ? Job::SUCCEEDED : Job::QUEUED);
    }
  }

  void steer() {
    const JobId id = std::max<JobId>(last_id_ - below(8), 1);
    const auto act = [&](void (JobChange::*action)(), bool allowed) {
      const auto refusal = jobs_.contains(id) ? Code::kFailedPrecondition : Code::kNotFound;
      return expect(allowed && jobs_.contains(id) ? std::nullopt : std::optional(refusal),
                    [&] { queue().act(id, action); });
    };
    ModelJob none{};
    ModelJob& job = jobs_.contains(id) ? jobs_[id] : none;
    const int choice = below(8);
    if (choice == 0) {
      if (act(&JobChange::cancel, job.state != Job::SUCCEEDED && job.state != Job::FAILED))
        job.become(Job::CANCELLED);
    } else if (choice == 1) {
      if (act(&JobChange::remove, job.rests())) jobs_.erase(id);
    } else if (choice <= 3) {
      if (!act(&JobChange::pause, !is_final(job.state))) return;
      job.pausing = true;
      if (job.state != Job::RUNNING) job.become(Job::PAUSED);
    } else if (act(&JobChange::resume, job.state != Job::SUCCEEDED)) {
      job.pausing = false;
      if (!job.rests()) return;
      job.crashes = 0;
      job.wait_again();
    }
  }

  void wait() {
    pass(below(5));
    for (auto& [id, job] : jobs_) {
      if (!job.lease.empty() && now_.count() - job.heard > kLease) crash(job);
    }
  }

  void reopen() {
    now_ += Seconds(below(100));
    restart();
    sweep_all(server(), std::chrono::system_clock::now(), {});
    for (auto& [id, job] : jobs_) job.heard = now_.count();
  }

  // Whoever reads this program's output stops or starts the engine, and then answers with a line.
  static void switch_engine(const std::string& order) {
    std::cout << "engines: " << order << '\n' << std::flush;
    std::string answer;
    ASSERT_TRUE(std::getline(std::cin, answer));
  }

  // No call gets through, and none leaves a trace.
  void do_without(const std::string& engine) {
    switch_engine("stop " + engine);
    expect(Code::kUnavailable, [&] { upload("rows", random_id()); });
    if (engine == "postgres") {
      has_crashed_ = true;
      now_ += Seconds(3 * kLease);
      for (ServerState& each : servers_) expect(Code::kUnavailable, [&] { each.share(); });
      for (auto& [id, job] : jobs_) job.heard = now_.count();
    }
    switch_engine("start " + engine);
    pass(0);
  }

  void compare() {
    std::set<std::string> needed;
    const std::vector<Job> listed = queue().list({}, INT64_MAX, -1);
    ASSERT_EQ(listed.size(), jobs_.size());
    for (const Job& real : listed) {
      const JobId id = job_id(real.name());
      const ModelJob& job = jobs_.at(id);
      ASSERT_EQ(std::tuple(real.state(), real.attempt(), real.crashes(), checkpoint_steps(id),
                           logged_steps(id)),
                std::tuple(job.state, job.attempt, job.crashes, job.checkpoints, job.steps))
          << real.name();
      needed.insert(sha256("rows"));
      if (job.prepared) needed.insert(sha256("made"));
      for (const std::int64_t step : job.checkpoints)
        needed.insert({sha256(weights(real.name(), step)), sha256("shared")});
    }
    sweep_released(server());
    ASSERT_THAT(server().blobs.list(), testing::ElementsAreArray(needed));
  }

  std::mt19937 random_{static_cast<std::uint32_t>(GetParam())};
  std::map<JobId, ModelJob> jobs_;
  JobId last_id_ = 0;
  bool has_crashed_ = false;
  std::vector<Claim> claims_;
  std::map<JobId, std::string> last_finished_;
};

TEST_P(RandomOperations, AgreeWithTheModel) {
  for (int operation = 0; operation < 1000 && !HasFailure(); ++operation) {
    SCOPED_TRACE(operation);
    if (environment("HONE_TEST_OUTAGES") && operation % 200 == 100)
      do_without(operation % 400 == 100 ? "postgres" : "s3");
    const int choice = below(100);
    if (choice < 4) {
      submit();
    } else if (choice < 24) {
      take();
    } else if (choice < 78) {
      work();
    } else if (choice < 90) {
      steer();
    } else if (choice < 98) {
      wait();
    } else {
      reopen();
    }
    compare();
  }
  EXPECT_GT(claims_.size(), 30);
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomOperations, testing::Range(0, 6));

}  // namespace
}  // namespace hone::server
