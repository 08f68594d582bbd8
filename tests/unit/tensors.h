// What the tests of the trainer share.
#pragma once

#include <ATen/DeviceAccelerator.h>
#include <gtest/gtest.h>

#include "worker/ops/dispatch.h"
#include "worker/ops/random.h"

namespace hone {

using at::Tensor;
using ops::Tensors;

// The first GPU if this program's kernels can use it, and otherwise the CPU.
inline at::Device test_device() {
  const auto card = kernels::find_card(0);
  const bool usable = card && card->tuned && at::hasCUDA();
  return usable ? at::Device(at::kCUDA, 0) : at::Device(at::kCPU);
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

// By the norm of the difference, and by the worst element, which one wrong index would show in.
inline testing::AssertionResult is_close(const Tensor& got, const Tensor& wanted,
                                         double tolerance) {
  if (got.sizes() != wanted.sizes() || got.scalar_type() != wanted.scalar_type()) {
    return testing::AssertionFailure()
           << got.sizes() << got.dtype() << " vs " << wanted.sizes() << wanted.dtype();
  }
  const Tensor exact = wanted.to(at::kDouble);
  const Tensor error = got.to(at::kDouble) - exact;
  const auto overall = (error.norm() / exact.norm().clamp_min(1e-30)).item<double>();
  const auto worst = (error.abs().max() / exact.abs().max().clamp_min(1e-30)).item<double>();
  if (overall <= tolerance && worst <= 2 * tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "off by " << overall << ", at worst " << worst;
}

class PlainTwins {
 public:
  PlainTwins() { ops::set_plain(true); }
  ~PlainTwins() { ops::set_plain(false); }
};

class Trying {
 public:
  explicit Trying(const ops::Experiments& experiments) { ops::set_experiments(experiments); }
  ~Trying() { ops::set_experiments({}); }
};

inline void expect_all_close(const Tensors& got, const Tensors& wanted, double tolerance) {
  ASSERT_EQ(got.size(), wanted.size());
  for (std::size_t i = 0; i < got.size(); ++i) {
    EXPECT_TRUE(is_close(got[i], wanted[i], tolerance)) << "result " << i;
  }
}

// Runs `compute` on the tuned path and on the twins.
inline void expect_like_twin(const std::function<Tensors()>& compute, double tolerance) {
  const Tensors tuned = compute();
  const PlainTwins plain;
  expect_all_close(tuned, compute(), tolerance);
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
