// How the server grants devices to a job of several ranks.
#include "tests/unit/queue_fixture.h"

namespace hone::server {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class Ranks : public Queue {
 protected:
  // As a worker's slot, it keeps its request id until it has a job.
  struct Device {
    v1::ClaimJobRequest request;
    Claim held;
  };

  std::vector<Device> connect(const std::string& name, int count, const std::string& address = "",
                              const std::string& card = "A100") {
    v1::AnnounceWorkerRequest announcement;
    v1::Worker& worker = *announcement.mutable_worker();
    worker.set_name("workers/" + name);
    worker.set_rank_address(address);
    for (int index = 0; index < count; ++index) {
      v1::Device& device = *worker.add_devices();
      device.set_id(fmt::format("cuda:{}", index));
      device.set_memory_bytes(1000);
      device.set_description(card);
    }
    dispatcher().announce(announcement);
    std::vector<Device> devices(count);
    for (int index = 0; Device & device : devices) {
      *device.request.mutable_worker() = worker;
      *device.request.mutable_device() = worker.devices(index++);
    }
    return devices;
  }

  // Returns the job that it got, or 0.
  JobId ask(Device& device) {
    if (device.held.has_job() || device.request.request_id().empty())
      device.request.set_request_id(random_id());
    device.held = dispatcher().claim(device.request).response;
    return device.held.has_job() ? job_id(device.held.job().name()) : 0;
  }

  JobId enqueue_for(int ranks, int priority = 0) {
    return enqueue([=](auto& spec) {
      spec.set_num_processes(ranks);
      spec.set_priority(priority);
    });
  }

  void start_on_both(JobId id, Device& first, Device& second) {
    ASSERT_THAT((std::vector{ask(first), ask(second), ask(first)}), ElementsAre(0, id, id));
  }

  void step(const Device& device, bool idle) {
    v1::ReportProgressRequest request;
    *request.mutable_lease() = device.held.lease();
    request.set_step(1);
    request.set_idle(idle);
    dispatcher().report(request);
  }
};

TEST_F(Ranks, GetAllTheirDevicesAtOnceAndSmallJobsDoNotPassThem) {
  auto devices = connect("a", 2);
  const JobId running = enqueue_for(1);
  const JobId large = enqueue_for(2);
  const JobId small = enqueue_for(1);
  EXPECT_EQ(ask(devices[0]), running);
  EXPECT_EQ(ask(devices[1]), 0);
  EXPECT_EQ(ask(devices[1]), 0);
  EXPECT_EQ(queue().get(large).attempt(), 0);
  EXPECT_THAT(queue().get(large).waiting_reason(), HasSubstr("2 free devices"));

  succeed(devices[0].held);
  EXPECT_EQ(ask(devices[0]), large);
  restart();
  EXPECT_EQ(ask(devices[1]), large);
  EXPECT_EQ(devices[0].held.lease().id(), devices[1].held.lease().id());
  EXPECT_EQ(devices[0].held.lease().rank(), 0);
  EXPECT_EQ(devices[1].held.lease().rank(), 1);
  EXPECT_EQ(queue().get(small).state(), Job::QUEUED);
}

TEST_F(Ranks, ThatCanNeverBeTogetherHoldNoDevice) {
  auto apart = connect("a", 1);
  connect("b", 1, "10.0.0.2");
  const JobId large = enqueue_for(2);
  const JobId small = enqueue_for(1);
  EXPECT_THAT(queue().get(large).obstacle(), HasSubstr("it needs 2 devices of one kind"));
  EXPECT_EQ(ask(apart[0]), small);
  connect("unlike", 1, "10.0.0.4", "T4");
  EXPECT_NE(queue().get(large).obstacle(), "");
  connect("c", 1, "10.0.0.3");
  EXPECT_EQ(queue().get(large).obstacle(), "");
}

TEST_F(Ranks, AreNotGivenADeviceThatHasGoneSilent) {
  auto gone = connect("a", 1, "10.0.0.1");
  auto present = connect("b", 1, "10.0.0.2");
  enqueue_for(2);
  EXPECT_EQ(ask(gone[0]), 0);
  pass(0.75 * kLease);
  EXPECT_EQ(ask(present[0]), 0);
}

TEST_F(Ranks, LearnWhereToMeetAndAllLoseTheLeaseWithOne) {
  auto first = connect("a", 1, "10.0.0.1");
  auto second = connect("b", 1, "10.0.0.2");
  const JobId id = enqueue_for(2);
  start_on_both(id, first[0], second[0]);
  v1::ReportProgressRequest request;
  *request.mutable_lease() = first[0].held.lease();
  request.set_meeting_place("10.0.0.1:5000");
  dispatcher().report(request);
  *request.mutable_lease() = second[0].held.lease();
  request.set_meeting_place("10.0.0.2:6000");
  EXPECT_EQ(dispatcher().report(request).meeting_place(), "10.0.0.1:5000");

  pass(kLease - 1);
  report(first[0].held);
  pass(2);
  EXPECT_THAT(queue().get(id).last_interruption().reason(), HasSubstr("workers/b was silent"));
  EXPECT_THAT([&] { report(first[0].held); }, Throws(Code::kAborted, "the lease has ended"));
}

TEST_F(Ranks, MayWaitForEachOtherButEndWithinALeaseOnceNoneGetsOn) {
  auto devices = connect("a", 2);
  const JobId id = enqueue_for(2);
  start_on_both(id, devices[0], devices[1]);
  for (int second = 0; second <= 3 * kLease + 1; ++second) {
    ASSERT_EQ(queue().get(id).state(), Job::RUNNING);
    step(devices[0], second > 2 * kLease);
    step(devices[1], second > 0);
    pass(1);
  }
  EXPECT_THAT(queue().get(id).last_interruption().reason(), HasSubstr("the ranks stalled"));
}

TEST_F(Ranks, ThatMustWaitLetNoLaterJobClearADeviceForThem) {
  auto devices = connect("a", 2);
  for (int index = 0; const int priority : {9, 0}) {
    const JobId id = enqueue_for(1, priority);
    EXPECT_EQ(ask(devices[index++]), id);
  }
  enqueue_for(2, 5);
  enqueue_for(1, 3);
  pass(1);
  EXPECT_EQ(report(devices[1].held), Interruption::CAUSE_UNSPECIFIED);
}

TEST_F(Ranks, OfAHigherPriorityClearAsManyDevicesAsTheyNeed) {
  auto devices = connect("a", 3);
  for (Device& device : devices) {
    const JobId id = enqueue_for(1);
    EXPECT_EQ(ask(device), id);
  }
  enqueue_for(2, 1);
  pass(1);
  std::vector<Interruption::Cause> causes;
  causes.reserve(devices.size());
  for (const Device& device : devices) causes.push_back(report(device.held));
  EXPECT_THAT(causes, ElementsAre(Interruption::CAUSE_UNSPECIFIED, Interruption::PREEMPTED,
                                  Interruption::PREEMPTED));
}

}  // namespace
}  // namespace hone::server
