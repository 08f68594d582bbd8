// Chooses a job's plan of kernels from what its device can do.
#pragma once

#include "arch/kernels/kernel_plan.h"
#include "arch/lora_config.h"
#include "hone/internal/self_test.pb.h"
#include "hone/v1/job.pb.h"

namespace hone::arch {

// Each of these has a rival that gives the same result: flash attention, LoRA beside the
// weight's own product, and Hone's grouped products.
inline const KernelSet& variants() {
  static const KernelSet kVariants = {Kernel::kCudnnAttention, Kernel::kWideLora,
                                      Kernel::kCutlassProducts};
  return kVariants;
}

// Wide LoRA's margin is a multiple of this: a whole tile of the matrix units, and the only margin
// that the self-test times.
inline constexpr std::int64_t kMarginStep = 64;

// The kernels that do anything in a dtype.
KernelSet kernels_for(Dtype dtype);

struct Abilities {
  bool is_cpu = true;
  // As in v1::Device.
  int compute_capability = 0;
  // What the device has the instructions for, and has not been seen to get wrong.
  KernelSet usable;
  // The variants that are expected to beat their rivals, and those that were timed to.
  KernelSet guessed_faster;
  KernelSet timed_faster;

  // Of a device by its description alone. A CPU is taken to be this machine's.
  static Abilities of(const v1::Device& device);
  // What a job is planned for before it has a device.
  static Abilities of_usual_cpu();
  static Abilities of_card(int compute_capability);

  // Only a CPU and NVIDIA's cards are known to.
  bool has_fp64() const { return is_cpu || compute_capability > 0; }

  // Leaves out what has not passed, and takes the timings unless it is a CPU.
  void apply(const internal::Verdict& verdict);
};

// What a job's plan depends on. Its members must outlive it, and the spec has been resolved.
struct JobTraits {
  const v1::JobSpec& spec;
  const Architecture& model;
  const std::optional<LoraConfig>& lora;
};

// The same job on the same abilities always gets the same plan. Whether the device has the dtype is
// not checked here. The margin is the most that any projection could need.
KernelPlan choose_kernels(const JobTraits& job, const Abilities& device);

// Gives the plan the kernels that a checkpoint names. If the job or the device rules them out, it
// leaves the plan as it is and returns why.
std::optional<std::string> take_over_kernels(KernelPlan& plan,
                                             const std::vector<std::string>& saved,
                                             const JobTraits& job, const Abilities& device);

// A warning for each of the job's `experiments` that the plan does not follow.
std::vector<std::string> unmet_experiments(const KernelPlan& plan, const v1::JobSpec& spec);

}  // namespace hone::arch
