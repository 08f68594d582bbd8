// What a job's weights, gradients and optimizer take of each of its devices.
#pragma once

#include <map>
#include <optional>

#include "arch/kernels/kernel_plan.h"
#include "arch/lora_config.h"
#include "arch/modules.h"
#include "arch/trained.h"
#include "common/spec/optimizers.h"

namespace hone::arch {

// In bytes, for one rank.
struct Resident {
  double frozen_weights = 0;
  // Their fp32 masters and their copies in the compute dtype.
  double trained_weights = 0;
  double gradients = 0;
  double optimizer = 0;
  // What offload_optimizer keeps off the device.
  double on_host = 0;
  // What passes. The whole blocks that are gathered from the ranks or summed over them:
  double exchanged = 0;
  // The largest copies: of a block's matrix for its product, and in an update.
  double matrix_copy = 0;
  double update_workspace = 0;
};

// The spec has been resolved.
Resident count_resident(const Architecture& model, const v1::JobSpec& spec,
                        const std::optional<LoraConfig>& lora, const KernelPlan& plan,
                        int zero_stage);

}  // namespace hone::arch
