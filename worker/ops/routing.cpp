#include "worker/ops/routing.h"

namespace hone::ops {
namespace {

Routes route_plain(const Tensor& logits, const Routing& routing) {
  const Tensor probabilities = logits.softmax(1, at::kFloat);
  // ATen's topk breaks ties differently on each device.
  const Tensor picks = logits.detach()
                           .argsort(/*stable=*/true, 1, /*descending=*/true)
                           .narrow(1, 0, routing.top_k)
                           .contiguous();
  const Tensor weights = probabilities.gather(1, picks);
  return {picks.to(at::kInt), routing.renormalises ? weights / weights.sum(1, true) : weights,
          at::zeros_like(probabilities).scatter_(1, picks, 1).sum(0),
          routing.sums_probabilities ? probabilities.sum(0) : Tensor()};
}

SortedPicks sort_plain(const Tensor& picks, std::int64_t experts) {
  const auto [in_order, order] = picks.flatten().sort(/*stable=*/true, 0, /*descending=*/false);
  return {order.floor_divide(picks.size(1)).to(at::kInt),
          order.argsort().to(at::kInt).view(picks.sizes()),
          at::searchsorted(in_order, at::arange(experts + 1, picks.options()), /*out_int32=*/true)};
}

// The rows of each token's first pick, or of its second, and so on, in fp32.
Tensor rows_of_pick(const Tensor& rows, const SortedPicks& sorted, std::int64_t pick) {
  return rows.index_select(0, sorted.rows.select(1, pick)).to(at::kFloat);
}

// `weights` may be undefined.
Tensor sum_plain(const Tensor& rows, const Tensor& weights, const SortedPicks& sorted) {
  Tensor sum = rows.new_zeros({sorted.rows.size(0), rows.size(1)}, at::kFloat);
  for (std::int64_t pick = 0; pick < sorted.rows.size(1); ++pick) {
    Tensor term = rows_of_pick(rows, sorted, pick);
    sum += weights.defined() ? term.mul_(weights.narrow(1, pick, 1)) : term;
  }
  return sum.to(rows.scalar_type());
}

Tensors weighted_sum_backward_plain(const Tensor& d_sum, const Tensor& rows, const Tensor& weights,
                                    const SortedPicks& sorted) {
  const Tensor d_rows = at::empty_like(rows);
  Tensors d_weights;
  for (std::int64_t pick = 0; pick < sorted.rows.size(1); ++pick) {
    d_weights.push_back(rows_of_pick(rows, sorted, pick).mul_(d_sum).sum(1));
    d_rows.index_copy_(0, sorted.rows.select(1, pick).to(at::kLong),
                       (d_sum * weights.narrow(1, pick, 1)).to(rows.scalar_type()));
  }
  return {d_rows, at::stack(d_weights, 1)};
}

}  // namespace

Routes route(const KernelPlan& /*plan*/, const Tensor& logits, const Routing& routing) {
  return route_plain(logits, routing);
}

SortedPicks sort_picks(const KernelPlan& /*plan*/, const Tensor& picks, std::int64_t experts) {
  return sort_plain(picks, experts);
}

Tensor gather_rows(const KernelPlan& /*plan*/, const Tensor& x, const SortedPicks& sorted) {
  return x.detach().index_select(0, sorted.tokens);
}

Tensor sum_rows(const KernelPlan& /*plan*/, const Tensor& rows, const SortedPicks& sorted) {
  return sum_plain(rows, {}, sorted);
}

Tensor weighted_sum(const KernelPlan& /*plan*/, const Tensor& rows, const Tensor& weights,
                    const SortedPicks& sorted) {
  const auto backward = [=](const Tensors& d) {
    return weighted_sum_backward_plain(d[0], rows, weights, sorted);
  };
  return record({rows, weights}, false,
                [&] { return Recording{{sum_plain(rows, weights, sorted)}, backward}; })[0];
}

}  // namespace hone::ops
