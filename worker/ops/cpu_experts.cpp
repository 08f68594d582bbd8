#include "worker/ops/cpu_experts.h"

#include <ATen/ceil_div.h>
#include <torch/csrc/autograd/autograd.h>

#include "worker/kernels/host_transpose.h"
#include "worker/ops/dispatch.h"
#include "worker/ops/product.h"

namespace hone::ops {
namespace {

// Both are contiguous, and are taken as matrices: `from` with `rows` rows.
void transpose_into(const Tensor& to, const Tensor& from, std::int64_t rows, bool adds) {
  using kernels::host::Transpose;
  const Transpose args{element_of(from), rows,          from.numel() / rows,
                       from.data_ptr(),  to.data_ptr(), adds};
  const auto squares = [](std::int64_t length) {
    return at::ceil_div<std::int64_t>(length, Transpose::kSide);
  };
  in_parallel(typeid(Transpose), squares(args.rows) * squares(args.columns), from.numel(),
              [&](kernels::host::Items some) { kernels::host::run(args, some); });
}

// One projection, for the length of a forward or a backward pass.
class ProjectionInTurn {
 public:
  ProjectionInTurn(const KernelPlan& plan, const StackedProjection& projection,
                   std::int64_t experts)
      : plan_(plan), thin_plan_(plan), projection_(projection), experts_(experts) {
    thin_plan_.kernels.set(Kernel::kOneDnnProducts, false);
    if (!projection.up) return;
    const Tensor& up = projection.up->value;
    ups_ = up.new_empty({experts, up.size(0), up.size(1) / experts});
    transpose_into(ups_, up.contiguous(), up.numel() / experts, /*adds=*/false);
  }

  // scale * x Aᵀ; undefined without LoRA.
  Tensor narrow(std::int64_t expert, const Tensor& x) const {
    if (!projection_.down) return {};
    return product(thin_plan_, x, part(projection_.down->value, expert).t(), projection_.scale);
  }

  // Each row gets its share of the bias, or if `shares` is undefined all of it.
  Tensor forward(std::int64_t expert, const Tensor& x, const Tensor& narrow,
                 const Tensor& shares) const {
    const Tensor row = bias(expert);
    Tensor y = product(plan_, x, matrix(expert).t(), 1, shares.defined() ? Tensor() : row);
    if (row.defined() && shares.defined()) y.addcmul_(shares, row);
    if (narrow.defined()) add_product(plan_, y, narrow, ups_[expert].t());
    return y;
  }

  // Adds the weights' gradients, and returns x's if it is wanted.
  Tensor backward(std::int64_t expert, const Tensor& d_y, const Tensor& x, const Tensor& narrow,
                  const Tensor& shares, bool needs_d_x) {
    if (is_trained(projection_.weight))
      add_product(plan_, part(projection_.weight->grad, expert), d_y.t(), x);
    if (is_trained(projection_.bias)) {
      part(projection_.bias->grad.view(-1), expert)
          .add_((shares.defined() ? d_y * shares : d_y).sum(0, false, at::kFloat));
    }
    Tensor d_x = needs_d_x ? product(plan_, d_y, matrix(expert)) : Tensor();
    if (!narrow.defined()) return d_x;
    if (projection_.up->trained()) {
      if (!d_ups_.defined()) d_ups_ = ups_.new_zeros(ups_.sizes(), at::kFloat);
      add_product(plan_, d_ups_[expert], d_y.t(), narrow);
    }
    const Tensor d_narrow = product(thin_plan_, d_y, ups_[expert], projection_.scale);
    if (projection_.down->trained())
      add_product(plan_, part(projection_.down->grad, expert), d_narrow.t(), x);
    if (needs_d_x) add_product(plan_, d_x, d_narrow, part(projection_.down->value, expert));
    return d_x;
  }

  // After the last expert's `backward`.
  void finish() const {
    if (d_ups_.defined()) transpose_into(projection_.up->grad, d_ups_, experts_, /*adds=*/true);
  }

  Tensor bias(std::int64_t expert) const {
    return projection_.bias ? part(projection_.bias->value.view(-1), expert) : Tensor();
  }

 private:
  Tensor part(const Tensor& whole, std::int64_t expert) const {
    const std::int64_t rows = whole.size(0) / experts_;
    return whole.narrow(0, expert * rows, rows);
  }
  Tensor matrix(std::int64_t expert) const {
    return projection_.matrices(experts_).matrix(plan_, expert, experts_);
  }

  KernelPlan plan_;
  // For LoRA's products, which take less time than oneDNN needs to compile a new shape.
  KernelPlan thin_plan_;
  StackedProjection projection_;
  std::int64_t experts_;
  // B and its gradient, as [experts, outputs, rank].
  Tensor ups_;
  Tensor d_ups_;
};

// Some of one expert's rows, and what the backward pass keeps of them.
struct ExpertTurn {
  std::int64_t expert;
  // int32. The last is repeated to fill a few more rows, whose share is 0.
  Tensor tokens;
  // Places in the router's weights, for all but those rows.
  Tensor picks;
  // [rows, 1]: those weights.
  Tensor shares;
  Tensor gate_up;
  Tensor gate_up_narrow;
  Tensor down_narrow;

  Tensor without_filling(const Tensor& rows) const { return rows.narrow(0, 0, picks.size(0)); }
  void add_to_tokens(const Tensor& sums, const Tensor& rows) const {
    sums.index_add_(0, without_filling(tokens), without_filling(rows).to(at::kFloat));
  }
  // The down projection is linear, so its input can take the weight in place of its output, which
  // the weight's gradient then does not need.
  Tensor weigh(const Tensor& rows) const { return (rows * shares).to(rows.scalar_type()); }
};

std::vector<ExpertTurn> turns_of(const KernelPlan& plan, const Tensor& weights,
                                 const SortedPicks& sorted) {
  // oneDNN compiles each shape, and remembers about a thousand.
  const std::int64_t multiple =
      plan.has(Kernel::kOneDnnProducts) || plan.has(Kernel::kNativeBf16) ? 4 : 1;
  const Tensor order = sorted.rows.flatten().argsort();
  const Tensor tokens = order.floor_divide(weights.size(1)).to(at::kInt);
  const Tensor shares = weights.take(order).unsqueeze(1);
  std::vector<ExpertTurn> turns;
  for (const auto& [expert, begin, end] : groups_in(sorted.bounds)) {
    for (std::int64_t first = begin; first < end; first += arch::kRowsInExpertsTurn) {
      const std::int64_t count = std::min(end - first, arch::kRowsInExpertsTurn);
      const GroupRows rows{expert, first, first + count};
      const std::int64_t filling = at::round_up(count, multiple) - count;
      turns.push_back({rows.group, at::cat({rows.of(tokens), tokens[rows.end - 1].expand(filling)}),
                       rows.of(order), at::constant_pad_nd(rows.of(shares), {0, 0, 0, filling})});
    }
  }
  return turns;
}

Tensors backward_in_turn(const KernelPlan& plan, const Tensor& d_out, const Tensor& x,
                         const Tensor& weights, const Experts& experts,
                         std::vector<ExpertTurn>& turns) {
  ProjectionInTurn gate_up(plan, experts.gate_up, experts.count);
  ProjectionInTurn down(plan, experts.down, experts.count);
  const Tensor d_x = x.requires_grad() ? x.new_zeros(x.sizes(), at::kFloat) : Tensor();
  const Tensor d_weights = weights.new_empty(weights.sizes());
  for (ExpertTurn& kept : turns) {
    const ExpertTurn turn = std::move(kept);
    const Tensor leaf = turn.gate_up.detach().requires_grad_();
    const Tensor hidden = [&] {
      const at::AutoGradMode with_gradients(true);
      return gated(plan, leaf, experts.gate);
    }();
    const Tensor d_y = d_out.index_select(0, turn.tokens);
    const Tensor d_weighed = down.backward(turn.expert, d_y, turn.weigh(hidden), turn.down_narrow,
                                           turn.shares, /*needs_d_x=*/true);
    const Tensor d_shares = (d_weighed.to(at::kFloat) * hidden).sum(1);
    if (const Tensor bias = down.bias(turn.expert); bias.defined())
      d_shares.add_(d_y.to(at::kFloat).mv(bias.to(at::kFloat)));
    d_weights.put_(turn.picks, turn.without_filling(d_shares));

    if (!d_x.defined() && !experts.gate_up.trains()) continue;
    const Tensor d_gate_up = torch::autograd::grad({hidden}, {leaf}, {turn.weigh(d_weighed)})[0];
    const Tensor d_rows = gate_up.backward(turn.expert, d_gate_up, x.index_select(0, turn.tokens),
                                           turn.gate_up_narrow, {}, d_x.defined());
    if (d_x.defined()) turn.add_to_tokens(d_x, d_rows);
  }
  gate_up.finish();
  down.finish();
  return {d_x.defined() ? d_x.to(x.scalar_type()) : d_x, d_weights};
}

}  // namespace

Tensor mix_experts_in_turn(const KernelPlan& plan, const Tensor& x, const Tensor& weights,
                           const SortedPicks& sorted, const Experts& experts) {
  const bool keeps = at::GradMode::is_enabled();
  return record(
      {x, weights}, experts.gate_up.trains() || experts.down.trains(), [&]() -> Recording {
        const ProjectionInTurn gate_up(plan, experts.gate_up, experts.count);
        const ProjectionInTurn down(plan, experts.down, experts.count);
        const Tensor out = x.new_zeros(x.sizes(), at::kFloat);
        std::vector<ExpertTurn> turns = turns_of(plan, weights, sorted);
        for (ExpertTurn& turn : turns) {
          const Tensor rows = x.index_select(0, turn.tokens);
          turn.gate_up_narrow = gate_up.narrow(turn.expert, rows);
          turn.gate_up = gate_up.forward(turn.expert, rows, turn.gate_up_narrow, {});
          const Tensor weighed = turn.weigh(gated(plan, turn.gate_up, experts.gate));
          turn.down_narrow = down.narrow(turn.expert, weighed);
          turn.add_to_tokens(out,
                             down.forward(turn.expert, weighed, turn.down_narrow, turn.shares));
          if (!keeps) turn = {};
        }
        return {{out.to(x.scalar_type())}, [=, turns = std::move(turns)](const Tensors& d) mutable {
                  return backward_in_turn(plan, d[0], x, weights, experts, turns);
                }};
      })[0];
}

}  // namespace hone::ops
