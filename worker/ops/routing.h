// The way from tokens to experts and back. Nothing here makes the host wait.
#pragma once

#include "worker/ops/autograd.h"

namespace hone::ops {

struct Routes {
  // [tokens, top_k], int32: the experts with the largest logits, from the largest down. Of equal
  // logits, the first is taken.
  Tensor picks;
  // [tokens, top_k], fp32 and differentiable: their softmax probabilities.
  Tensor weights;
  // [experts], fp32: how many tokens picked each.
  Tensor counts;
  // [experts], fp32 and differentiable: the sum of each one's probability over the tokens.
  // Undefined unless it was asked for.
  Tensor probabilities;
};

struct Routing {
  std::int64_t top_k;
  // A token's weights are scaled to add up to 1.
  bool renormalises;
  bool sums_probabilities;
};

// From [tokens, experts].
Routes route(const KernelPlan& plan, const Tensor& logits, const Routing& routing);

// [2, experts]: the routes' counts and probabilities, as if each token were there as many times as
// the fp32 `repeats` says.
Tensor repeated_load(const Tensor& logits, const Routes& routes, const Tensor& repeats);

// The experts work on a row for each pick, in the order of the experts and then of the tokens.
struct SortedPicks {
  // [tokens, top_k], int32: each pick's row.
  Tensor rows;
  // [experts + 1], int32: running totals of the experts' rows, from 0.
  Tensor bounds;

  // [rows]: each one's token. It costs a sort.
  Tensor tokens() const { return rows.flatten().argsort().div_(rows.size(1), "floor"); }
};

SortedPicks sort_picks(const KernelPlan& plan, const Tensor& picks, std::int64_t experts);

// From tokens to rows, and the sum back again. Each is the other's backward pass, and autograd sees
// neither.
Tensor gather_rows(const KernelPlan& plan, const Tensor& x, const SortedPicks& sorted);
Tensor sum_rows(const KernelPlan& plan, const Tensor& rows, const SortedPicks& sorted);

// For each token, the sum of its rows times their weights. It is differentiable in both.
Tensor weighted_sum(const KernelPlan& plan, const Tensor& rows, const Tensor& weights,
                    const SortedPicks& sorted);

}  // namespace hone::ops
