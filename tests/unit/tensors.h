// What the tests of the trainer share.
#pragma once

#include <ATen/DeviceAccelerator.h>
#include <gtest/gtest.h>

#include "common/base/jobs.h"
#include "common/base/text.h"
#include "worker/engine/device.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/random.h"
#include "worker/self_test/checks.h"

namespace hone {

using at::Tensor;
using ops::Kernel;
using ops::KernelPlan;
using ops::Tensors;

// The device that TEST_DEVICE names, which must then be there; or else the first GPU, or the CPU.
// It has the settings that a job's has.
inline at::Device test_device() {
  static const at::Device kDevice = [] {
    const at::Device device(environment("TEST_DEVICE").value_or(at::hasCUDA() ? "cuda:0" : "cpu"));
    train::configure_device(device, v1::JobSpec(), INT64_MAX);
    return device;
  }();
  return kDevice;
}

inline arch::Abilities test_abilities() { return self_test::abilities_of(test_device()); }

// Those of the three that the device has.
inline std::vector<at::ScalarType> test_dtypes() {
  if (is_before_ampere(test_abilities().compute_capability)) return {at::kFloat, at::kHalf};
  return {at::kFloat, at::kBFloat16, at::kHalf};
}

inline KernelPlan plain_plan(at::ScalarType dtype = at::kFloat) {
  using enum arch::Dtype;
  return {.is_cpu = test_device().is_cpu(),
          .dtype = dtype == at::kFloat  ? kFp32
                   : dtype == at::kHalf ? kFp16
                                        : kBf16};
}

// All that the device has but the variants, which `more` may add.
inline KernelPlan tuned_plan(at::ScalarType dtype = at::kFloat, arch::KernelSet more = {}) {
  KernelPlan plan = plain_plan(dtype);
  plan.kernels =
      (test_abilities().usable - (arch::variants() - more)) & arch::kernels_for(plan.dtype);
  return plan;
}

// The same values for the same seed, on any device.
inline Tensor noise(at::IntArrayRef shape, at::ScalarType dtype, std::uint64_t seed) {
  return at::randn(shape, ops::generator_for(seed)).to(test_device(), dtype);
}

// A few units in the last place.
inline double rounding_of(at::ScalarType dtype) {
  if (dtype == at::kFloat) return 2e-6;
  return dtype == at::kHalf ? 1.5e-3 : 1.2e-2;
}

inline testing::AssertionResult is_close(const Tensor& got, const Tensor& wanted,
                                         double tolerance) {
  const double difference = self_test::difference(got, wanted);
  if (difference <= tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << got.sizes() << got.dtype() << " is off by " << difference
                                     << " from " << wanted.sizes() << wanted.dtype();
}

inline void expect_all_close(const Tensors& got, const Tensors& wanted, double tolerance) {
  ASSERT_EQ(got.size(), wanted.size());
  for (std::size_t i = 0; i < got.size(); ++i) {
    EXPECT_TRUE(is_close(got[i], wanted[i], tolerance)) << "result " << i;
  }
}

// Runs `compute` on the tuned path and on the twins.
inline void expect_like_twin(at::ScalarType dtype,
                             const std::function<Tensors(const KernelPlan&)>& compute,
                             double roundings = 1) {
  expect_all_close(compute(tuned_plan(dtype)), compute(plain_plan(dtype)),
                   roundings * rounding_of(dtype));
}

// Sends seeded noise back from the outputs.
inline void backward_from(const Tensors& outputs) {
  Tensor total = at::zeros({}, test_device());
  for (std::uint64_t seed = 100; const Tensor& output : outputs) {
    total =
        total + (output.to(at::kFloat) * noise(output.sizes(), output.scalar_type(), seed++)).sum();
  }
  total.backward();
}

}  // namespace hone
