#pragma once

#include <string_view>

#include "worker/ops/autograd.h"

namespace hone::ops {

// One place in a model where values are dropped.
struct Dropout {
  double probability = 0;
  std::uint32_t site = 0;

  static Dropout at(std::string_view name, double probability);
  bool applies(const Tensor& token_keys) const { return probability > 0 && token_keys.defined(); }
};

// `token_keys` has an int32 for each row of `x`, and is undefined outside training. The mask
// depends only on those keys, the site and the column, so it does not change with the batch's
// layout.
Tensor dropout(const KernelPlan& plan, const Tensor& x, const Dropout& where,
               const Tensor& token_keys);
// Adds uniform noise within each row's fp32 bound. It depends on what a mask does.
Tensor with_noise(const Tensor& x, const Tensor& bounds, const Tensor& token_keys);
// sum += dropout(x), for a dropout that applies. Outside autograd.
void add_dropout(const KernelPlan& plan, const Tensor& sum, const Tensor& x, const Dropout& where,
                 const Tensor& token_keys);

// The kernels' hash of int32 values, in their place.
Tensor scramble(const Tensor& bits);

}  // namespace hone::ops
