#include "worker/ops/grouped_product.h"

#include "worker/ops/product.h"

namespace hone::ops {
namespace {

struct GroupRows {
  std::int64_t group;
  std::int64_t begin;
  std::int64_t end;

  Tensor of(const Tensor& matrix) const { return matrix.slice(0, begin, end); }
};

// Those that have rows. The host waits for the device.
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

Tensor matrix_of(const KernelPlan& plan, const Stack& stack, std::int64_t group,
                 std::int64_t groups) {
  const std::int64_t rows = stack.packed ? stack.packed->rows / groups : 0;
  const Tensor matrix = stack.packed
                            ? expand_rows(plan, *stack.packed, group * rows, rows, dtype_of(plan))
                            : stack.dense[group];
  return stack.transposed ? matrix.t() : matrix;
}

Tensor grouped_product_plain(const KernelPlan& plan, const Tensor& bounds,
                             const std::vector<GroupedTerm>& terms, double scale,
                             const Tensor& bias) {
  Tensor out;
  for (const GroupRows& rows : groups_in(bounds)) {
    Tensor sum;
    for (const auto& [x, matrices] : terms) {
      const Tensor matrix = matrix_of(plan, matrices, rows.group, bounds.size(0) - 1);
      const Tensor term = product(plan, rows.of(x), matrix, scale);
      sum = sum.defined() ? sum.add_(term) : term;
    }
    if (!out.defined()) out = sum.new_empty({terms.front().x.size(0), sum.size(1)});
    rows.of(out).copy_(bias.defined() ? sum.add_(bias[rows.group]) : sum);
  }
  return out;
}

}  // namespace

Tensor grouped_product(const KernelPlan& plan, const Tensor& bounds,
                       const std::vector<GroupedTerm>& terms, double scale, const Tensor& bias) {
  return grouped_product_plain(plan, bounds, terms, scale, bias);
}

void add_grouped_products(const KernelPlan& plan, const Tensor& bounds, const Tensor& sums,
                          const Tensor& a, const Tensor& b) {
  for (const GroupRows& rows : groups_in(bounds))
    add_product(plan, sums[rows.group], rows.of(a).t(), rows.of(b));
}

void add_grouped_sums(const KernelPlan& /*plan*/, const Tensor& bounds, const Tensor& sums,
                      const Tensor& rows) {
  for (const GroupRows& some : groups_in(bounds))
    sums[some.group].add_(some.of(rows).sum(0, false, at::kFloat));
}

}  // namespace hone::ops
