#pragma once

#include "worker/adapters/model_plan.h"
#include "worker/engine/device.h"

namespace hone::train {

// The job's plan of kernels. One that resumes takes over its checkpoint's, so that it ends with the
// same bytes. The log says so if it cannot, and names what has failed the device's self-test.
arch::KernelPlan plan_kernels(const Task& task, const adapters::ModelPlan& model,
                              const Device& device, Reporter& reporter);

}  // namespace hone::train
