// Products in which each group of rows has a matrix of its own. `bounds` is int32 and on the
// device: running totals of the groups' rows, from 0. A group may be empty. Autograd sees none of
// these, and only their twins make the host wait.
//
// The kernels take rows that are whole packs, or filled up to them with zeros, as the rows of their
// own results are. So a LoRA may have any rank.
#pragma once

#include "worker/ops/nf4.h"

namespace hone::ops {

struct GroupRows {
  std::int64_t group;
  std::int64_t begin;
  std::int64_t end;

  Tensor of(const Tensor& matrix) const { return matrix.slice(0, begin, end); }
};

// Those that have rows. The host waits for the device.
std::vector<GroupRows> groups_in(const Tensor& bounds);

// A matrix for each group.
struct Stack {
  // [groups, rows, columns], contiguous; undefined if they are packed.
  Tensor dense;
  // The same matrices, one above another. They are expanded for each product.
  const PackedRows* packed = nullptr;
  // The product is with their transposes.
  bool transposed = false;

  Stack t() const { return {dense, packed, !transposed}; }
  // As a product takes it.
  Tensor matrix(const KernelPlan& plan, std::int64_t group, std::int64_t groups) const;
};

struct GroupedTerm {
  Tensor x;
  Stack matrices;
};

// scale * (the sum of x * its group's matrix over one or two terms) + its group's row of `bias`
Tensor grouped_product(const KernelPlan& plan, const Tensor& bounds,
                       const std::vector<GroupedTerm>& terms, double scale = 1,
                       const Tensor& bias = {});

// sums[group] += aᵀ b over the group's rows. `sums` is fp32 and contiguous.
void add_grouped_products(const KernelPlan& plan, const Tensor& bounds, const Tensor& sums,
                          const Tensor& a, const Tensor& b);

}  // namespace hone::ops
