// The trainer's side of a device's self-test. common/self_test.h has the side that starts it.
#pragma once

#include "common/self_test.h"
#include "shapes/kernel_choice.h"
#include "worker/self_test/cases.h"

namespace hone::self_test {

// Before any verdict.
shapes::Abilities abilities_of(at::Device device);
// Those that the device has, and in which the kernel does anything.
std::vector<shapes::Dtype> dtypes_for(Kernel kernel, const shapes::Abilities& device);

// A plan under which the kernel's case reaches it. It has `others` too, except its rivals.
KernelPlan plan_to_try(Kernel kernel, shapes::Dtype dtype, const shapes::Abilities& device,
                       shapes::KernelSet others);

// Runs a case under the plan on the device, and plainly on the host, and returns the `difference`
// of the result that is furthest off. Throws if a write went past a tensor's end.
double compare_with_twin(const Case& tried, Size size, const KernelPlan& plan, at::Device device);

// Makes the checks that the verdict lacks, and reports each as it begins and ends. It returns after
// the first that has not passed. `set_up` readies the device.
void run_checks(at::Device device, Verdict verdict, const std::function<void()>& set_up,
                const std::function<void(const internal::SelfTestUpdate&)>& report);

}  // namespace hone::self_test
