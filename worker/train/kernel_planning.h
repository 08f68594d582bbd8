#pragma once

#include "worker/adapters/blueprint.h"
#include "worker/train/compute.h"

namespace hone::train {

// The job's plan of kernels. One that resumes takes over its checkpoint's, so that it ends with the
// same bytes. The log says so if it cannot, and names what has failed the device's self-test.
shapes::KernelPlan plan_kernels(const Task& task, const adapters::Blueprint& model,
                                const Compute& compute, Reporter& reporter);

}  // namespace hone::train
