// The inputs of one run of an operation, and the comparison of two runs' results.
#pragma once

#include <deque>

#include "worker/ops/autograd.h"

namespace hone::self_test {

using at::Tensor;
using ops::Kernel;
using ops::KernelPlan;
using ops::Tensors;

// Two trials that are asked for the same things in the same order get the same values, on any two
// devices, unless they are for timing. What it returns must not outlive it.
class Trial {
 public:
  enum class Purpose { kComparing, kTiming };
  Trial(const KernelPlan& plan, at::Device device, Purpose purpose = Purpose::kComparing)
      : plan_(plan), device_(device), purpose_(purpose) {}

  const KernelPlan& plan() const { return plan_; }
  at::Device device() const { return device_; }
  at::ScalarType dtype() const { return ops::dtype_of(plan_); }

  // Normal values, in the plan's dtype unless another is given. They lie between two runs of NaN,
  // which a read past either end brings into the results.
  Tensor noise(at::IntArrayRef shape, double deviation = 1,
               std::optional<at::ScalarType> dtype = {});
  // int32 values from 0 up to `end`.
  Tensor integers(std::int64_t count, std::int64_t end);
  // Noise whose gradient is a result.
  Tensor input(at::IntArrayRef shape, double deviation = 1);
  // Likewise. The gradient does not start at zero, since operations must add to it.
  const ops::Weight& weight(at::IntArrayRef shape, double deviation = 1);
  const ops::Weight& frozen(const Tensor& value, std::int64_t margin = 0);

  // Sends noise back from the outputs. Returns them, and then the inputs' and weights' gradients.
  Tensors backward(Tensors outputs);

  // Whether nothing has written past either end of any noise.
  bool guards_hold() const;

 private:
  KernelPlan plan_;
  at::Device device_;
  Purpose purpose_;
  std::uint64_t seed_ = 0;
  Tensors guards_;
  Tensors inputs_;
  std::deque<ops::Weight> weights_;
  Tensors d_outputs_;
};

// The larger of the difference's relative norm and half its worst element's share of the largest,
// which one wrong index shows in. Infinite for other shapes or types, and for a NaN.
double difference(const Tensor& got, const Tensor& wanted);

}  // namespace hone::self_test
