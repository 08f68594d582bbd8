// Chooses a layout that fits a device.
#pragma once

#include "arch/plan/kernel_choice.h"
#include "arch/plan/memory.h"
#include "hone/v1/job.pb.h"

namespace hone::arch {

// What a plan leaves on a GPU for the driver's context and the libraries' workspaces.
inline constexpr std::int64_t kContextBytes = std::int64_t{600} << 20;

// Plans for passes that are full of the job's longest example. The same job on the same device
// always gets the same layout. Its arguments must outlive it.
class Planner {
 public:
  Planner(const MemoryModel& model, const v1::JobSpec& spec, const v1::Summary& rows);

  // It recomputes no more blocks than that example needs, and then makes passes as large as fit.
  Layout plan(std::int64_t device_bytes) const;
  // For the room that the weights and the optimizer leave. Each of the `retries` halves it.
  GenerationLimits plan_generation(const Layout& layout, std::int64_t device_bytes,
                                   int retries = 0) const;
  // The smallest device for which that plan fits.
  std::int64_t least_device_bytes() const;

  // The next layout to try once `layout` has run out of memory on `tokens` tokens, in sequences of
  // at most `longest`. Nothing if there is no smaller one.
  std::optional<Layout> shrink(Layout layout, std::int64_t tokens, std::int64_t longest) const;

  std::int64_t peak(const Layout& layout) const;

 private:
  std::int64_t most_recomputed() const;
  bool may_use_host() const { return !model_.plan().is_cpu && most_recomputed() > 0; }

  const MemoryModel& model_;
  const v1::JobSpec& spec_;
  std::int64_t source_;
  std::int64_t target_;
  std::int64_t longest_;
  double tiles_per_token_;
};

// The job's memory at the lowest stage of ZeRO that fits the device, or else at the one that needs
// least.
MemoryModel choose_stage(const JobTraits& job, const KernelPlan& plan, const v1::Summary& rows,
                         std::int64_t device_bytes);

// Adds what the job needs of a device, as it is and with other settings, to a summary of its rows.
void summarise_memory(const Architecture& model, const v1::JobSpec& spec,
                      const std::optional<LoraConfig>& lora, v1::Summary& summary);

}  // namespace hone::arch
