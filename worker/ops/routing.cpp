#include "worker/ops/routing.h"

#include "worker/kernels/routing.h"
#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

Routes route_plain(const Tensor& logits, const Routing& routing) {
  const Tensor probabilities = logits.to(at::kFloat).softmax(1);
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
  return {order.argsort().to(at::kInt).view(picks.sizes()),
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

std::int32_t* int32s_of(const Tensor& tensor) {
  return static_cast<std::int32_t*>(data_of(tensor));
}

Tensor contiguous_if_defined(const Tensor& tensor) {
  return tensor.defined() ? tensor.contiguous() : tensor;
}

Routes route_kernel(const Tensor& logits, const Routing& routing) {
  // Enough to fill the largest device, and few enough that their parts are quickly summed.
  constexpr std::int64_t kMostBlocks = 512;
  const std::int64_t tokens = logits.size(0);
  const Tensor picks = at::empty({tokens, routing.top_k}, logits.options().dtype(at::kInt));
  const Tensor weights = picks.new_empty(picks.sizes(), at::kFloat);
  const kernels::Router router{.element = element_of(logits),
                               .tokens = tokens,
                               .experts = static_cast<int>(logits.size(1)),
                               .top_k = static_cast<int>(routing.top_k),
                               .renormalises = routing.renormalises,
                               .logits = logits.data_ptr(),
                               .picks = int32s_of(picks),
                               .weights = floats_of(weights)};
  const int blocks = std::min(tokens / kernels::kRouterWarps + 1, kMostBlocks);
  const Tensor parts = weights.new_empty({blocks * kernels::kRouterWarps, 2, router.experts});
  launch(kernels::RouterForward{router, blocks, floats_of(parts)}, stream_of(logits));
  const Tensor totals = parts.sum(0);

  // It holds the tensors that `router` points into.
  const auto backward = [router, logits, held = Tensors{picks, weights}](const Tensors& d) {
    const Tensor d_weights = contiguous_if_defined(d[0]);
    const Tensor d_probabilities = contiguous_if_defined(d[1]);
    const Tensor d_logits = at::empty_like(logits);
    launch(kernels::RouterBackward{router, floats_of(d_weights), floats_of(d_probabilities),
                                   data_of(d_logits)},
           stream_of(logits));
    return Tensors{d_logits};
  };
  const Tensors outputs = record({logits}, false, [&] {
    return Recording{{weights.variable_data(), totals[1].variable_data()}, backward};
  });
  return {picks, outputs[0], totals[0], routing.sums_probabilities ? outputs[1] : Tensor()};
}

kernels::PickedRows picked_rows(const Tensor& x, const Tensor& weights, const SortedPicks& sorted) {
  return {.element = element_of(x),
          .tokens = sorted.rows.size(0),
          .top_k = static_cast<int>(sorted.rows.size(1)),
          .width = static_cast<int>(x.size(1)),
          .rows = int32s_of(sorted.rows),
          .weights = floats_of(weights)};
}

// The weighted rows, and if there are `others`, each pick's dot product of x with them.
Tensors spread_kernel(const Tensor& x, const Tensor& weights, const Tensor& others,
                      const SortedPicks& sorted) {
  const Tensor out = x.new_empty({sorted.rows.numel(), x.size(1)});
  const Tensor dots = others.defined() ? at::empty_like(weights) : Tensor();
  launch(kernels::SpreadRows{picked_rows(x, weights, sorted), x.data_ptr(), x.stride(0),
                             data_of(out), data_of(others), floats_of(dots)},
         stream_of(x));
  return {out, dots};
}

// `weights` may be undefined.
Tensor sum_picks(const KernelPlan& plan, const Tensor& rows, const Tensor& weights,
                 const SortedPicks& sorted) {
  if (!takes(plan, Kernel::kRouting, rows)) return sum_plain(rows, weights, sorted);
  Tensor out = rows.new_empty({sorted.rows.size(0), rows.size(1)});
  launch(kernels::SumRows{picked_rows(rows, weights, sorted), data_of(rows), data_of(out)},
         stream_of(rows));
  return out;
}

}  // namespace

Routes route(const KernelPlan& plan, const Tensor& logits, const Routing& routing) {
  TORCH_CHECK(routing.top_k >= 1 && routing.top_k <= logits.size(1), "a token cannot pick ",
              routing.top_k, " of ", logits.size(1), " experts");
  const bool suits =
      logits.size(1) <= kernels::kMostExperts && routing.top_k <= kernels::kMostPicks;
  return plan.has(Kernel::kRouting) && suits ? route_kernel(logits.contiguous(), routing)
                                             : route_plain(logits, routing);
}

Tensor repeated_load(const Tensor& logits, const Routes& routes, const Tensor& repeats) {
  const Tensor probabilities = logits.softmax(1, at::kFloat);
  const Tensor picked = at::zeros_like(probabilities).scatter_(1, routes.picks.to(at::kLong), 1);
  return (at::stack({picked, probabilities}) * repeats.unsqueeze(1)).sum(1);
}

SortedPicks sort_picks(const KernelPlan& plan, const Tensor& picks, std::int64_t experts) {
  if (!plan.has(Kernel::kRouting)) return sort_plain(picks, experts);
  SortedPicks sorted{at::empty_like(picks), picks.new_empty({experts + 1})};
  launch(kernels::SortPicks{static_cast<int>(picks.numel()), static_cast<int>(experts),
                            int32s_of(picks), int32s_of(sorted.rows), int32s_of(sorted.bounds)},
         stream_of(picks));
  return sorted;
}

Tensor gather_rows(const KernelPlan& plan, const Tensor& x, const SortedPicks& sorted) {
  if (!takes(plan, Kernel::kRouting, x)) return x.detach().index_select(0, sorted.tokens());
  return spread_kernel(as_rows(x), {}, {}, sorted)[0];
}

Tensor sum_rows(const KernelPlan& plan, const Tensor& rows, const SortedPicks& sorted) {
  return sum_picks(plan, rows.detach(), {}, sorted);
}

Tensor weighted_sum(const KernelPlan& plan, const Tensor& rows, const Tensor& weights,
                    const SortedPicks& sorted) {
  return record({rows, weights}, false, [&]() -> Recording {
    const Tensor shares = weights.contiguous();
    return {{sum_picks(plan, rows, shares, sorted)}, [=](const Tensors& d) {
              return takes(plan, Kernel::kRouting, rows)
                         ? spread_kernel(as_rows(d[0]), shares, rows, sorted)
                         : weighted_sum_backward_plain(d[0], rows, shares, sorted);
            }};
  })[0];
}

}  // namespace hone::ops
