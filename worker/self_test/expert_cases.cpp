#include "worker/self_test/expert_cases.h"

#include "worker/ops/experts.h"

namespace hone::self_test {
namespace {

// From logits to sorted rows and back. The second form has an odd number of experts, and many ties.
Operation routing_and_back(Trial& trial, Size size) {
  const bool is_odd = size.form == 1;
  const std::int64_t experts =
      is_odd ? size.width / 2 + 1 : std::min<std::int64_t>(size.width, 128);
  const ops::Routing routing{is_odd ? 3 : 8, /*renormalises=*/!is_odd, /*sums_probabilities=*/true};
  const Tensor logits = trial.input({size.rows, experts});
  if (is_odd) logits.detach().round_();
  const Tensor x = trial.noise({size.rows, size.width});
  const Tensor rows = trial.input({size.rows * routing.top_k, size.width});
  return [=, &trial] {
    const KernelPlan& plan = trial.plan();
    const ops::Routes routes = route(plan, logits, routing);
    const ops::SortedPicks sorted = sort_picks(plan, routes.picks, experts);
    Tensors results =
        trial.backward({weighted_sum(plan, rows, routes.weights, sorted), routes.probabilities});
    results.insert(results.end(),
                   {routes.picks, routes.weights, routes.counts, sorted.rows, sorted.bounds,
                    gather_rows(plan, x, sorted), sum_rows(plan, rows, sorted)});
    return results;
  };
}

// The whole matrix, and its second half.
Operation mxfp4_weights(Trial& trial, Size size) {
  ops::PackedRows rows{ops::PackedRows::Format::kMxfp4, 4 * size.rows, size.width};
  rows.place_alone(trial.device(), trial.dtype());
  rows.values.view(-1).view(at::kInt).copy_(trial.integers(rows.values.numel() / 4, INT32_MAX) * 3);
  rows.block_scales.copy_(trial.integers(rows.block_scales.numel(), 6) + 124);
  return [=, &trial] {
    return Tensors{expand(trial.plan(), {rows}, trial.dtype()),
                   expand_rows(trial.plan(), rows, rows.rows / 2, rows.rows / 2, trial.dtype())};
  };
}

// Frozen with LoRA; or with every weight trained, biases, and a rank that is not whole packs.
ops::StackedProjection stacked_projection(Trial& trial, std::int64_t experts, std::int64_t outputs,
                                          std::int64_t inputs, bool trains_all) {
  const double deviation = 1 / std::sqrt(inputs);
  const std::int64_t rank = trains_all ? 5 : 16;
  return {.weight = trains_all ? &trial.weight({experts * outputs, inputs}, deviation)
                               : &trial.frozen(trial.noise({experts * outputs, inputs}, deviation)),
          .bias = trains_all ? &trial.weight({1, experts * outputs}) : nullptr,
          .down = &trial.weight({experts * rank, inputs}, deviation),
          .up = &trial.weight({outputs, rank * experts}, 1 / std::sqrt(rank)),
          .scale = 0.5};
}

// At the size to time, an H100 has 32 experts of 1,024 by 4,096, with 512 rows each. In the second
// form a few experts have many rows, so that they span the kernel's squares.
Operation mixture(Trial& trial, Size size) {
  const bool trains_all = size.form == 1;
  const std::int64_t count = trains_all ? 3 : std::max<std::int64_t>(size.rows / 256, 4);
  const std::int64_t tokens = (trains_all ? 6 : 1) * size.rows + 16;
  const std::int64_t inner = std::max<std::int64_t>(size.rows / 64 * 8, 40);
  const Tensor x = trial.input({tokens, size.width});
  const Tensor logits = trial.input({tokens, count});
  const ops::Experts experts{
      count, stacked_projection(trial, count, 2 * inner, size.width, trains_all),
      stacked_projection(trial, count, size.width, inner, trains_all), ops::Gate::kSilu};
  return [=, &trial] {
    const ops::Routes routes = route(trial.plan(), logits, {.top_k = 2});
    return trial.backward({mix_experts(trial.plan(), x, routes, experts)});
  };
}

}  // namespace

Case routing_case() { return {routing_and_back, 2}; }
Case mxfp4_case() { return {mxfp4_weights, 1}; }
Case experts_case() { return {mixture, 2}; }

}  // namespace hone::self_test
