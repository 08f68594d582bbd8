// Several users of one fleet, and several servers of one store.
#include <gmock/gmock.h>

#include <random>
#include <thread>

#include "common/base/at_once.h"
#include "server/base/turns.h"
#include "server/service/users.h"
#include "tests/unit/expect_error.h"
#include "tests/unit/queue_fixture.h"

namespace hone::server {
namespace {

using testing::ElementsAre;

class Sharing : public Queue {
 protected:
  void cap(const std::string& user, std::optional<std::int64_t> devices) {
    server().store.write([&](Tables& tables) { tables.users.set_cap(user, devices); });
  }

  // The owners of the jobs that start until none can, one letter each.
  std::string start_all() {
    std::string owners;
    for (Claim next; (next = claim()).has_job();) owners += next.job().owner().front();
    return owners;
  }
};

TEST_F(Sharing, TheUserWhoHoldsTheFewestDevicesGoesFirst) {
  for (int count = 0; count < 5; ++count) enqueue_as("ada");
  claim();
  claim();
  const JobId first = enqueue_as("bob");
  enqueue_as("bob");
  const JobId last = enqueue_as("bob");
  EXPECT_THAT(queue().get(first).waiting_reason(), testing::HasSubstr("next in line"));
  EXPECT_THAT(queue().get(last).waiting_reason(), testing::HasSubstr("behind 3 jobs"));
  EXPECT_EQ(start_all(), "bbabaa");
}

TEST_F(Sharing, UsersTakeTurnsAtOneDeviceAndAtOnePreparation) {
  for (const char* user : {"ada", "ada", "ada", "bob", "bob", "cy"}) {
    anyone_.set_user(user);
    queue().submit(request());
  }
  anyone_.Clear();
  for (const char* device : {"", "cpu"}) {
    std::string owners;
    for (Claim next; (next = claim(device)).has_job(); succeed(next))
      owners += next.job().owner().front();
    EXPECT_EQ(owners, "abcaba") << device;
  }
}

TEST_F(Sharing, ACapHoldsBackOnlyItsUser) {
  cap("ada", 1);
  enqueue_as("ada");
  const JobId second = enqueue_as("ada");
  const Claim running = claim();
  enqueue_as("bob");
  enqueue_as("bob");
  EXPECT_EQ(start_all(), "bb");
  EXPECT_THAT(queue().get(second).waiting_reason(),
              testing::HasSubstr("may hold 1 device, and holds 1"));
  enqueue_as("ada", [](auto& spec) { spec.set_priority(5); });
  pass(0);
  EXPECT_EQ(report(running), Interruption::CAUSE_UNSPECIFIED);
  succeed(running);
  EXPECT_EQ(start_all(), "a");
  cap("ada", std::nullopt);
  EXPECT_EQ(start_all(), "a");
}

TEST_F(Sharing, ClaimsAtTheSameTimeTakeEachJobOnceAndKeepToACap) {
  constexpr int kJobsEach = 12;
  cap("ada", 3);
  for (int count = 0; count < 2 * kJobsEach; ++count) enqueue_as(count % 2 == 0 ? "ada" : "bob");
  std::mutex mutex;
  std::map<std::string, std::vector<std::string>> taken;
  for_each_at_once(8, 8, [&](std::int64_t worker) {
    for (Claim next; (next = claim("cpu", fmt::format("workers/{}", worker))).has_job();) {
      const std::lock_guard lock(mutex);
      taken[next.job().owner()].push_back(next.job().name());
    }
  });
  EXPECT_EQ(start_all(), "");
  EXPECT_EQ(taken["ada"].size(), 3);
  EXPECT_EQ(taken["bob"].size(), kJobsEach);
  EXPECT_EQ(std::set(taken["bob"].begin(), taken["bob"].end()).size(), kJobsEach);
}

TEST_F(Sharing, ARepeatedCallThatOvertakesItsFirstTryCountsOnce) {
  v1::SubmitJobRequest once = request();
  once.set_request_id("once");
  for_each_at_once(6, 6, [&](std::int64_t) { queue().submit(once); });
  EXPECT_EQ(queue().list({}, INT64_MAX, -1).size(), 1);
  queue().submit(request());
  std::array<std::string, 6> leases;
  for_each_at_once(
      6, 6, [&](std::int64_t at) { leases.at(at) = claim("", "workers/w", "same").lease().id(); });
  EXPECT_THAT(leases, testing::Each(testing::AllOf(testing::Not(""), leases[0])));
}

TEST_F(Sharing, ASweepNeverTakesAFileThatAnotherCallIsRecording) {
  const std::jthread sweeper([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) sweep_released(servers_.back());
  });
  for_each_at_once(3, 3, [&](std::int64_t user) {
    Caller caller;
    caller.set_role(v1::Token::USER);
    caller.set_user(user == 0 ? "ada" : "bob");
    const JobQueue own(servers_.front(), caller);
    v1::SubmitJobRequest job;
    job.mutable_job()->mutable_spec()->set_model_name_or_path("owner/model");
    job.mutable_job()->mutable_spec()->set_train_file("rows");
    v1::File& rows = *job.mutable_job()->add_inputs();
    rows.set_path("train_file/rows");
    rows.set_sha256(sha256("contested"));
    rows.set_size_bytes(9);
    for (int round = 0; round < 25; ++round) {
      BlobAccess blobs(servers_.front(), caller, "");
      blobs.write(rows.sha256(), 9, 0, "contested");
      JobId id = 0;
      try {
        id = job_id(own.submit(job).name());
      } catch (const Error& error) {
        // The user's other job has taken the upload over, and has been deleted.
        ASSERT_TRUE(user > 0 && error.code() == Code::kFailedPrecondition) << error.what();
        continue;
      }
      EXPECT_EQ(blobs.read(rows.sha256())(), "contested");
      own.act(id, &JobChange::cancel);
      own.act(id, &JobChange::remove);
    }
  });
}

TEST_F(Sharing, DeviceTimeIsCountedForEachDay) {
  using namespace std::chrono;
  const Day day = 2026y / 3 / 31;
  server().store.write([&](Tables& tables) {
    tables.users.end_turn("ada", 2, (day + 23h).time_since_epoch(), (day + 51h).time_since_epoch());
    tables.users.end_turn("ada", 0, day.time_since_epoch(), (day + 5h).time_since_epoch());
  });
  const auto hours = [&](const char* first, const char* last) {
    v1::ListUsersRequest period;
    period.set_first_day(first);
    period.set_last_day(last);
    return list_users(server(), anyone_, period).at(0).device_hours();
  };
  EXPECT_EQ(hours("", ""), 56);
  EXPECT_EQ(hours("2026-03-31", "2026-03-31"), 2);
  EXPECT_EQ(hours("2026-4-1", "2026-04-01"), 48);
  EXPECT_EQ(hours("2026-04-02", ""), 6);
  EXPECT_THAT([&] { hours("2026-02-30", ""); }, Refuses("a date like"));
}

TEST_F(Sharing, AServerThatWasOutOfTouchEndsNoLease) {
  const JobId id = enqueue();
  claim();
  now_ += Seconds(3 * kLease);
  end_faulty_leases(servers_.front());
  pass(kLease - 1);
  EXPECT_EQ(queue().get(id).state(), Job::RUNNING);
  pass(5);
  EXPECT_EQ(queue().get(id).last_interruption().cause(), Interruption::WORKER_LOST);
}

TEST_F(Sharing, NamesMayHoldAnyCharacter) {
  const std::string odd("a\0b\1\2'?1", 8);
  v1::SubmitJobRequest job = request();
  job.set_request_id(odd);
  (*job.mutable_job()->mutable_metadata())["key"] = odd;
  const std::string name = queue().submit(job).name();
  EXPECT_EQ(queue().submit(job).name(), name);
  EXPECT_EQ(queue().recent_request("a", Seconds(60)), odd);
  EXPECT_EQ(queue().list({.metadata = {{{"key", odd}}}}, INT64_MAX, -1).size(), 1);
  job.set_request_id("a");
  EXPECT_NE(queue().submit(job).name(), name);
}

TEST(Turns, KeepEachOwnersOrderAndCapAndEvenOutTheirDevices) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto below = [&](int bound) { return static_cast<std::int64_t>(random() % bound); };
  for (int round = 0; round < 300; ++round) {
    std::map<std::string, Standing> standings;
    for (const char* owner : {"a", "b", "c"})
      standings[owner] = {below(4), below(3) == 0 ? std::optional(below(6)) : std::nullopt,
                          below(3)};
    std::vector<Place> waiting;
    for (int id = 1; id <= 15; ++id) {
      const std::int64_t priority = below(3);
      waiting.push_back(
          {id, "", std::string(1, static_cast<char>('a' + below(3))), priority, 0, 1});
    }
    const auto has_room = [&](const Place& place) {
      return standings[place.owner].held < standings[place.owner].cap.value_or(INT64_MAX);
    };
    for (const Place& next : in_turns(waiting, standings, SIZE_MAX)) {
      ASSERT_TRUE(has_room(next));
      ASSERT_EQ(std::erase_if(waiting, [&](const Place& one) { return one.id == next.id; }), 1);
      for (const Place& other : waiting) {
        if (other.owner == next.owner) {
          ASSERT_LT(std::pair(other.priority, -other.id), std::pair(next.priority, -next.id));
        } else if (has_room(other)) {
          ASSERT_LE(standings[next.owner].held, standings[other.owner].held);
        }
      }
      ++standings[next.owner].held;
    }
    ASSERT_TRUE(std::ranges::none_of(waiting, has_room));
  }
}

TEST(Bus, WakesOneOfAGroupWhoPassesItOnUnlessItIsSettled) {
  Bus bus;
  std::deque<std::optional<Bus::Subscription>> alike(5);
  for (auto& one : alike) one.emplace(bus, 7, "alike");
  Bus::Subscription apart(bus, 7);
  const auto woken = [&] {
    std::vector<int> numbers;
    for (int at = 0; at < 5; ++at) {
      if (alike[at] && alike[at]->wait_for(Seconds(0))) numbers.push_back(at);
    }
    return numbers;
  };
  bus.publish(7);
  EXPECT_TRUE(apart.wait_for(Seconds(0)));
  EXPECT_THAT(woken(), ElementsAre(0));
  alike[0].reset();
  EXPECT_THAT(woken(), ElementsAre(1, 2));
  for (const int at : {1, 2}) {
    alike[at]->settle();
    alike[at].reset();
  }
  EXPECT_THAT(woken(), ElementsAre());
  alike[4]->leave_group();
  EXPECT_THAT(woken(), ElementsAre(4));
}

}  // namespace
}  // namespace hone::server
