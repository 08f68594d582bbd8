// The trainer's side of a device's self-test. common/tasks/self_test.h has the side that starts it.
#pragma once

#include "arch/plan/kernel_choice.h"
#include "common/tasks/self_test.h"
#include "worker/self_test/cases.h"

namespace hone::self_test {

// Before any verdict.
arch::Abilities abilities_of(at::Device device);
// Those that the device has, and in which the kernel does anything.
std::vector<arch::Dtype> dtypes_for(Kernel kernel, const arch::Abilities& device);

// A plan under which the kernel's case reaches it. It has `others` too, except its rivals.
KernelPlan plan_to_try(Kernel kernel, arch::Dtype dtype, const arch::Abilities& device,
                       arch::KernelSet others);

// Runs a case under the plan on the device, and plainly on the host, and returns the `difference`
// of the result that is furthest off. Throws if a write went past a tensor's end.
double compare_with_twin(const Case& tried, Size size, const KernelPlan& plan, at::Device device);

// Makes the checks that the verdict lacks, and reports each as it begins and ends. It returns after
// the first that has not passed. `set_up` readies the device.
void run_checks(at::Device device, Verdict verdict, const std::function<void()>& set_up,
                const std::function<void(const internal::SelfTestUpdate&)>& report);

}  // namespace hone::self_test
