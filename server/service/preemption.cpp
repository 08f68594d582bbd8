#include "server/service/preemption.h"

#include <algorithm>
#include <tuple>

#include "server/base/placement.h"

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
    if (!must_be_cleared()) return std::tuple(false, std::int64_t{0}, std::int64_t{0}, -job);
    return std::tuple(true, holding->shared_priority, holding->priority, -job);
  }

  bool yields_to(const v1::Job& other) const {
    if (!holding->can_yield) return false;
    return holding->owner == other.owner() ? holding->priority < other.spec().priority()
                                           : holding->shared_priority < shared_priority(other);
  }

  bool suits(const v1::Job& other, bool wants_gpu) const {
    return !why_not(other, *worker, *device) && !(wants_gpu && is_cpu(*device));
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
  for (const auto& [id, holding] : holdings) {
    for (const Holding::Rank& rank : holding.ranks) {
      const auto slot = std::ranges::find_if(slots, [&](const Slot& other) {
        return !other.holding && other.worker->name() == rank.assigned.worker() &&
               other.device->id() == rank.assigned.device();
      });
      if (slot != slots.end()) *slot = {slot->worker, slot->device, id, &holding};
    }
  }
  return slots;
}

// The first of the slots that are enough for the job; none if there are too few.
std::vector<Slot*> choose_slots(const v1::Job& job, bool wants_gpu, std::vector<Slot>& slots) {
  std::map<std::string, std::vector<Slot*>> pools;
  for (Slot& slot : slots) {
    if ((slot.must_be_cleared() && !slot.yields_to(job)) || !slot.suits(job, wants_gpu)) continue;
    std::vector<Slot*>& pool = pools[pool_of(*slot.worker, *slot.device)];
    pool.push_back(&slot);
    if (std::ssize(pool) == job.spec().num_processes()) return pool;
  }
  return {};
}

// A job that must wait holds each device that it could use, so clearing one helps no later job.
void drop_held_for(const v1::Job& job, const Roster::Verdict& verdict, std::vector<Slot>& slots) {
  std::erase_if(slots, [&](const Slot& slot) {
    return slot.suits(job, verdict.waits_for_gpu) &&
           verdict.devices_in(pool_of(*slot.worker, *slot.device)) >= job.spec().num_processes();
  });
}

}  // namespace

std::map<JobId, JobId> plan_preemptions(const std::vector<v1::Job>& waiting, const Roster& roster,
                                        const std::map<JobId, Holding>& holdings) {
  std::vector<Slot> slots = find_slots(roster.workers, holdings);
  std::map<JobId, JobId> plan;
  for (const v1::Job& job : waiting) {
    std::ranges::stable_sort(slots, {}, &Slot::cost);
    const auto verdict = roster.judge(job);
    const std::vector<Slot*> chosen = choose_slots(job, verdict->waits_for_gpu, slots);
    for (Slot* slot : chosen) {
      if (slot->must_be_cleared()) plan[slot->job] = job_id(job.name());
      slot->device = nullptr;
    }
    if (chosen.empty()) drop_held_for(job, *verdict, slots);
    std::erase_if(slots, [](const Slot& slot) { return !slot.device; });
    // A job that is displaced leaves all of its devices.
    for (Slot& slot : slots) {
      if (plan.contains(slot.job)) slot.holding = nullptr;
    }
  }
  return plan;
}

}  // namespace hone::server
