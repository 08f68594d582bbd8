#include "server/preemption.h"

#include <algorithm>
#include <tuple>

#include "server/placement.h"

namespace hone::server {
namespace {

struct Slot {
  const v1::Worker* worker;
  const v1::Device* device;
  JobId job = 0;
  const Holding* holding = nullptr;

  bool must_be_cleared() const { return holding && !holding->is_stopping; }
  // The lowest is taken first.
  auto cost() const {
    return std::tuple(must_be_cleared(), must_be_cleared() ? holding->priority : 0, -job);
  }
};

std::vector<Slot> find_slots(const std::vector<v1::Worker>& workers,
                             const std::map<JobId, Holding>& holdings) {
  std::vector<Slot> slots;
  for (const v1::Worker& worker : workers) {
    if (worker.draining()) continue;
    for (const v1::Device& device : worker.devices()) slots.push_back({&worker, &device});
  }
  // A worker's CPU slots share one id, and are alike.
  for (const auto& entry : holdings) {
    const auto slot = std::ranges::find_if(slots, [&](const Slot& other) {
      return !other.holding && other.worker->name() == entry.second.worker &&
             other.device->id() == entry.second.device;
    });
    if (slot != slots.end()) *slot = {slot->worker, slot->device, entry.first, &entry.second};
  }
  return slots;
}

}  // namespace

std::map<JobId, JobId> plan_preemptions(const std::vector<JobRecord>& waiting,
                                        const std::vector<v1::Worker>& workers,
                                        const std::map<JobId, Holding>& holdings) {
  std::vector<Slot> slots = find_slots(workers, holdings);
  std::ranges::sort(slots, {}, &Slot::cost);
  std::map<JobId, JobId> plan;
  for (const JobRecord& record : waiting) {
    const v1::Job& job = record.job();
    const auto chosen = std::ranges::find_if(slots, [&](const Slot& slot) {
      const bool available =
          !slot.must_be_cleared() ||
          (slot.holding->total_steps > 0 && slot.holding->priority < job.spec().priority());
      return available && !why_not(job, *slot.worker, *slot.device);
    });
    if (chosen == slots.end()) continue;
    if (chosen->must_be_cleared()) plan[chosen->job] = job_id(job.name());
    slots.erase(chosen);
  }
  return plan;
}

}  // namespace hone::server
