#include "worker/ops/experts.h"

#include "worker/kernels/kernels.h"
#include "worker/ops/grouped_product.h"

namespace hone::ops {
namespace {

// One projection of all the experts, as grouped products on the sorted rows.
class GroupedProjection {
 public:
  GroupedProjection(const KernelPlan& plan, const StackedProjection& projection,
                    const SortedPicks& sorted)
      : plan_(plan), projection_(projection), bounds_(sorted.bounds) {}

  Tensor forward(const Tensor& x) {
    std::vector<GroupedTerm> terms = {{x, weights().t()}};
    if (projection_.down) {
      narrow_ = grouped_product(plan_, bounds_, {{x, Stack{downs()}.t()}}, projection_.scale);
      terms.push_back({narrow_, Stack{ups()}});
    }
    return grouped_product(plan_, bounds_, terms, 1,
                           projection_.bias ? by_expert(projection_.bias->value) : Tensor());
  }

  // Whether the backward pass needs x.
  bool reads_input() const {
    return is_trained(projection_.weight) || is_trained(projection_.down);
  }

  Tensor backward(const Tensor& d_y, Tensor x, bool needs_d_x) const {
    if (is_trained(projection_.weight))
      add_grouped_products(plan_, bounds_, stacked(projection_.weight->grad), d_y, x);
    if (is_trained(projection_.bias))
      add_grouped_sums(plan_, bounds_, by_expert(projection_.bias->grad), d_y);
    std::vector<GroupedTerm> terms = {{d_y, weights()}};
    if (projection_.down) {
      const Tensor d_narrow =
          grouped_product(plan_, bounds_, {{d_y, Stack{ups()}.t()}}, projection_.scale);
      if (projection_.up->trained()) add_gradient(as_ups(projection_.up->grad), narrow_, d_y);
      if (projection_.down->trained()) add_gradient(stacked(projection_.down->grad), d_narrow, x);
      terms.push_back({d_narrow, Stack{downs()}});
    }
    x.reset();
    return needs_d_x ? grouped_product(plan_, bounds_, terms) : Tensor();
  }

 private:
  std::int64_t experts() const { return bounds_.size(0) - 1; }
  Tensor by_expert(const Tensor& bias) const { return bias.view({experts(), -1}); }
  Tensor stacked(const Tensor& matrix) const { return matrix.unflatten(0, {experts(), -1}); }
  // Each expert's Bᵀ, which has the shape that A has.
  Tensor as_ups(const Tensor& matrix) const {
    return matrix.unflatten(1, {-1, experts()}).permute({2, 1, 0});
  }

  Stack weights() const {
    if (projection_.is_packed()) return {.packed = &projection_.packed->front()};
    return {stacked(projection_.weight->value)};
  }

  // Zeros fill a rank up to whole packs.
  static Tensor in_whole_packs(const Tensor& factors) {
    const std::int64_t missing = -factors.size(1) & (kernels::kPack - 1);
    return (missing > 0 ? at::constant_pad_nd(factors, {0, 0, 0, missing}) : factors).contiguous();
  }
  Tensor downs() const { return in_whole_packs(stacked(projection_.down->value)); }
  Tensor ups() const { return in_whole_packs(as_ups(projection_.up->value)); }

  // For either factor, as [experts, rank, width].
  void add_gradient(const Tensor& gradient, const Tensor& narrow, const Tensor& wide) const {
    if (gradient.is_contiguous() && gradient.size(1) == narrow.size(1))
      return add_grouped_products(plan_, bounds_, gradient, narrow, wide);
    const Tensor sums = gradient.new_zeros({experts(), narrow.size(1), wide.size(1)});
    add_grouped_products(plan_, bounds_, sums, narrow, wide);
    gradient.add_(sums.narrow(1, 0, gradient.size(1)));
  }

  KernelPlan plan_;
  StackedProjection projection_;
  Tensor bounds_;
  // scale * x Aᵀ
  Tensor narrow_;
};

// From the tokens. Their rows are gathered again for the backward pass, rather than kept.
Tensor project_tokens(const KernelPlan& plan, const Tensor& x, const StackedProjection& projection,
                      const SortedPicks& sorted) {
  return record({x}, projection.trains(), [&]() -> Recording {
    GroupedProjection grouped(plan, projection, sorted);
    const Tensor y = grouped.forward(gather_rows(plan, x, sorted));
    return {{y},
            [plan, sorted, grouped, kept = grouped.reads_input() ? x : Tensor(),
             needs_d_x = x.requires_grad()](const Tensors& d) {
              const Tensor d_rows = grouped.backward(
                  d[0].contiguous(), kept.defined() ? gather_rows(plan, kept, sorted) : kept,
                  needs_d_x);
              return Tensors{needs_d_x ? sum_rows(plan, d_rows, sorted) : Tensor()};
            }};
  })[0];
}

Tensor project_rows(const KernelPlan& plan, const Tensor& x, const StackedProjection& projection,
                    const SortedPicks& sorted) {
  return record({x}, projection.trains(), [&]() -> Recording {
    GroupedProjection grouped(plan, projection, sorted);
    const Tensor y = grouped.forward(x);
    return {{y},
            [grouped, kept = grouped.reads_input() ? x : Tensor(),
             needs_d_x = x.requires_grad()](const Tensors& d) {
              return Tensors{grouped.backward(d[0].contiguous(), kept, needs_d_x)};
            }};
  })[0];
}

// The gate then leaves no room around its rows, which only a linear layer would use.
KernelPlan without_room(KernelPlan plan) {
  plan.margin = 0;
  plan.kernels.set(Kernel::kFp8, false);
  return plan;
}

}  // namespace

Tensor mix_experts(const KernelPlan& plan, const Tensor& x, const Routes& routes,
                   const Experts& experts) {
  const SortedPicks sorted = sort_picks(plan, routes.picks, experts.count);
  Tensor rows = project_tokens(plan, x, experts.gate_up, sorted);
  rows = gated(without_room(plan), rows, experts.gate);
  rows = project_rows(plan, rows, experts.down, sorted);
  return weighted_sum(plan, rows, routes.weights, sorted);
}

}  // namespace hone::ops
