#include "worker/ops/experts.h"

#include "worker/kernels/kernels.h"
#include "worker/ops/cpu_experts.h"

namespace hone::ops {
namespace {

// One projection of all the experts, as grouped products on the sorted rows.
class GroupedProjection {
 public:
  GroupedProjection(const KernelPlan& plan, const StackedProjection& projection,
                    const SortedPicks& sorted)
      : plan_(plan), projection_(projection), bounds_(sorted.bounds) {}

  Tensor forward(const Tensor& x) {
    std::vector<GroupedTerm> terms = {{x, projection_.matrices(experts()).t()}};
    if (projection_.down) {
      narrow_ = grouped_product(plan_, bounds_, {{x, downs().t()}}, projection_.scale);
      terms.push_back({narrow_, ups()});
    }
    const Tensor bias = projection_.bias ? projection_.bias->value.view({experts(), -1}) : Tensor();
    return grouped_product(plan_, bounds_, terms, 1, bias);
  }

  // Whether the backward pass needs x.
  bool reads_input() const {
    return is_trained(projection_.weight) || is_trained(projection_.down);
  }

  // It lets go of x before it makes x's gradient.
  Tensor backward(const Tensor& d_y, Tensor x, bool needs_d_x) const {
    if (is_trained(projection_.weight)) add_gradient(stacked(projection_.weight->grad), d_y, x);
    if (is_trained(projection_.bias)) {
      const Tensor ones = d_y.new_ones({d_y.size(0), kernels::kPack}).narrow(1, 0, 1);
      add_gradient(projection_.bias->grad.view({experts(), 1, -1}), ones, d_y);
    }
    std::vector<GroupedTerm> terms = {{d_y, projection_.matrices(experts())}};
    if (projection_.down) {
      const Tensor d_narrow =
          grouped_product(plan_, bounds_, {{d_y, ups().t()}}, projection_.scale);
      if (projection_.up->trained()) {
        const Tensor gradient = expert_first(projection_.up->grad);
        const Tensor sums = gradient.new_zeros(gradient.sizes());
        add_gradient(sums, narrow_, d_y);
        gradient.add_(sums);
      }
      if (projection_.down->trained()) add_gradient(stacked(projection_.down->grad), d_narrow, x);
      terms.push_back({d_narrow, downs()});
    }
    x.reset();
    return needs_d_x ? grouped_product(plan_, bounds_, terms) : Tensor();
  }

 private:
  std::int64_t experts() const { return bounds_.size(0) - 1; }
  Tensor stacked(const Tensor& matrix) const { return matrix.unflatten(0, {experts(), -1}); }
  // Each expert's Bᵀ, as [experts, rank, outputs].
  Tensor expert_first(const Tensor& up) const {
    return up.unflatten(1, {-1, experts()}).permute({2, 1, 0});
  }
  Stack downs() const { return {stacked(projection_.down->value)}; }
  Stack ups() const { return {expert_first(projection_.up->value).contiguous()}; }

  void add_gradient(const Tensor& sums, const Tensor& a, const Tensor& b) const {
    add_grouped_products(plan_, bounds_, sums, a, b);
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

}  // namespace

Tensor mix_experts(const KernelPlan& given, const Tensor& x, const Routes& routes,
                   const Experts& experts) {
  // The gate is to leave no room around its rows, which only a linear layer would use.
  KernelPlan plan = given;
  plan.margin = 0;
  plan.kernels.set(Kernel::kFp8, false);

  const SortedPicks sorted = sort_picks(plan, routes.picks, experts.count);
  if (plan.is_cpu && plan.has(Kernel::kGroupedProducts))
    return mix_experts_in_turn(plan, x, routes.weights, sorted, experts);
  Tensor rows = project_tokens(plan, x, experts.gate_up, sorted);
  rows = gated(plan, rows, experts.gate);
  rows = project_rows(plan, rows, experts.down, sorted);
  return weighted_sum(plan, rows, routes.weights, sorted);
}

}  // namespace hone::ops
