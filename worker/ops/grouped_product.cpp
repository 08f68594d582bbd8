#include "worker/ops/grouped_product.h"

#include <ATen/ceil_div.h>

#include "worker/kernels/grouped_product.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/product.h"

namespace hone::ops {
namespace {

Tensor grouped_product_plain(const KernelPlan& plan, const Tensor& bounds,
                             const std::vector<GroupedTerm>& terms, double scale,
                             const Tensor& bias) {
  Tensor out;
  for (const GroupRows& rows : groups_in(bounds)) {
    Tensor sum;
    for (const auto& [x, matrices] : terms) {
      const Tensor matrix = matrices.matrix(plan, rows.group, bounds.size(0) - 1);
      const Tensor term = product(plan, rows.of(x), matrix, scale);
      sum = sum.defined() ? sum.add_(term) : term;
    }
    if (!out.defined()) out = sum.new_empty({terms.front().x.size(0), sum.size(1)});
    rows.of(out).copy_(bias.defined() ? sum.add_(bias[rows.group]) : sum);
  }
  return out;
}

bool has_grouped_kernels(const KernelPlan& plan) {
  return plan.has(Kernel::kGroupedProducts) && !plan.is_cpu;
}

bool is_in_packs(const Tensor& rows) {
  return rows.stride(1) == 1 && rows.stride(0) % kernels::kPack == 0;
}

bool suits_grouped_kernel(const GroupedTerm& term) {
  const Stack& stack = term.matrices;
  const std::int64_t columns = stack.packed ? stack.packed->columns : stack.dense.size(2);
  return is_in_packs(term.x) && columns % kernels::kPack == 0;
}

kernels::Groups groups_of(const Tensor& bounds, const Tensor& like) {
  return {element_of(like), static_cast<int>(bounds.size(0) - 1),
          bounds.const_data_ptr<std::int32_t>()};
}

kernels::GroupedRows grouped_rows(const Tensor& rows) {
  return {rows.data_ptr(), static_cast<int>(rows.stride(0)), static_cast<int>(rows.size(1))};
}

// LibTorch's kernel has no scale, and takes fewer than 1,024 groups. LoRA's thin products are bound
// by memory, and would only pay for its second launch.
bool suits_cutlass(const Tensor& matrices, double scale) {
  constexpr std::int64_t kWidestRank = 64;
  return scale == 1 && matrices.size(0) < 1024 && matrices.size(1) % kernels::kPack == 0 &&
         matrices.size(2) % kernels::kPack == 0 && matrices.size(2) > kWidestRank;
}

Tensor grouped_product_kernel(const KernelPlan& plan, const Tensor& bounds,
                              std::vector<GroupedTerm> terms, double scale, const Tensor& bias) {
  const Tensor x = terms.front().x;
  for (GroupedTerm& term : terms) {
    if (const PackedRows* packed = term.matrices.packed) {
      term.matrices.dense =
          expand(plan, {*packed}, x.scalar_type()).unflatten(0, {bounds.size(0) - 1, -1});
    }
  }
  const Stack& stack = terms.front().matrices;
  const Tensor matrices = stack.transposed ? stack.dense.mT() : stack.dense;
  const std::int64_t width = matrices.size(2);
  const bool by_cutlass = plan.has(Kernel::kCutlassProducts) && suits_cutlass(matrices, scale);
  const Tensor out =
      by_cutlass ? at::_grouped_mm(x, matrices, bounds.slice(0, 1))
                 : x.new_empty({x.size(0), at::round_up<std::int64_t>(width, kernels::kPack)});
  if (by_cutlass) terms.erase(terms.begin());

  const auto term = [&](std::size_t number) -> kernels::GroupedProduct::Term {
    if (number >= terms.size()) return {};
    const auto& [rows, others] = terms[number];
    return {grouped_rows(rows), data_of(others.dense), others.transposed};
  };
  if (!terms.empty() || bias.defined()) {
    launch(kernels::GroupedProduct{groups_of(bounds, x), static_cast<int>(x.size(0)),
                                   static_cast<int>(width), term(0), term(1),
                                   static_cast<float>(scale), data_of(bias), data_of(out),
                                   /*adds=*/by_cutlass},
           stream_of(x));
  }
  return out.narrow(1, 0, width).variable_data();
}

}  // namespace

std::vector<GroupRows> groups_in(const Tensor& bounds) {
  const Tensor on_host = bounds.cpu();
  const auto* const totals = on_host.const_data_ptr<std::int32_t>();
  std::vector<GroupRows> groups;
  for (std::int64_t group = 0; group + 1 < bounds.size(0); ++group) {
    if (totals[group] < totals[group + 1])
      groups.push_back({group, totals[group], totals[group + 1]});
  }
  return groups;
}

Tensor Stack::matrix(const KernelPlan& plan, std::int64_t group, std::int64_t groups) const {
  const std::int64_t rows = packed ? packed->rows / groups : 0;
  const Tensor one =
      packed ? expand_rows(plan, *packed, group * rows, rows, dtype_of(plan)) : dense[group];
  return transposed ? one.t() : one;
}

Tensor grouped_product(const KernelPlan& plan, const Tensor& bounds,
                       const std::vector<GroupedTerm>& terms, double scale, const Tensor& bias) {
  const bool suits =
      std::ranges::all_of(terms, suits_grouped_kernel) && (!bias.defined() || is_in_packs(bias));
  return has_grouped_kernels(plan) && suits
             ? grouped_product_kernel(plan, bounds, terms, scale, bias)
             : grouped_product_plain(plan, bounds, terms, scale, bias);
}

void add_grouped_products(const KernelPlan& plan, const Tensor& bounds, const Tensor& sums,
                          const Tensor& a, const Tensor& b) {
  if (has_grouped_kernels(plan) && is_in_packs(a) && is_in_packs(b) &&
      b.size(1) % kernels::kPack == 0) {
    return launch(kernels::GroupedGradient{groups_of(bounds, a), grouped_rows(a), grouped_rows(b),
                                           static_cast<float*>(data_of(sums))},
                  stream_of(a));
  }
  for (const GroupRows& rows : groups_in(bounds))
    add_product(plan, sums[rows.group], rows.of(a).t(), rows.of(b));
}

}  // namespace hone::ops
