#include "worker/ops/dora.h"

#include "worker/ops/product.h"

namespace hone::ops {
namespace {

// |w + s b A|² = |w|² + s b · (2 w Aᵀ + s b A Aᵀ), so the sum of the matrices is never made.
Tensor norms_of_rows(const KernelPlan& plan, const Tensor& matrix, const Tensor& down,
                     const Tensor& up, double scale) {
  const at::NoGradGuard constant;
  const Tensor a = down.to(at::kFloat);
  const Tensor b = up.to(at::kFloat) * scale;
  const Tensor across = product(plan, matrix, down.t()).to(at::kFloat).addmm_(b, a.mm(a.t()), 2);
  const Tensor own = at::linalg_vector_norm(matrix, 2, 1, false, at::kFloat);
  // Rounded as the magnitudes are, so that a new adapter changes nothing.
  return own.square().add_(across.mul_(b).sum(1)).clamp_min_(0).sqrt_().to(down.scalar_type());
}

// Each row's learnt length over its own, for every output. A row of zeros stays as it is.
Tensor gains_of(const KernelPlan& plan, const Projection& projection, const LowRank::Up& up,
                const Tensor& down, double scale) {
  Tensor& norms = up.magnitudes->row_norms;
  if (!norms.defined()) {
    norms = norms_of_rows(
        plan, projection.rows_of_module(plan, up.first_column, up.weight->value.size(0)), down,
        up.weight->value, scale);
    norms.masked_fill_(norms.eq(0), 1);
  }
  return tracked(*up.magnitudes) / norms;
}

// Autograd would keep a packed matrix expanded.
Tensor frozen_product(const KernelPlan& plan, const Tensor& x, const Projection& projection,
                      const LowRank::Up& up) {
  const auto matrix = [plan, &projection, &up] {
    return projection.rows_of_module(plan, up.first_column, up.weight->value.size(0));
  };
  return record({x}, false, [&]() -> Recording {
    return {{product(plan, x, matrix().t())},
            [=](const Tensors& d) { return Tensors{product(plan, d[0], matrix())}; }};
  })[0];
}

}  // namespace

Tensor with_magnitudes(const KernelPlan& plan, const Tensor& y, const Tensor& x,
                       const Projection& projection, const Tensor& token_keys) {
  const bool drops = projection.low_rank.front().dropout.applies(token_keys);
  // Side by side, a piece for each module that is adapted and for each gap between them.
  Tensors pieces;
  std::int64_t covered = 0;
  const auto skip_to = [&](std::int64_t column) {
    if (column > covered)
      pieces.push_back(drops ? y.slice(1, covered, column) : y.new_ones({column - covered}));
  };
  for (const LowRank& term : projection.low_rank) {
    const Tensors downs = term.down->value.chunk(std::ssize(term.ups));
    for (std::size_t index = 0; const LowRank::Up& up : term.ups) {
      skip_to(up.first_column);
      covered = up.first_column + up.weight->value.size(0);
      pieces.push_back(gains_of(plan, projection, up, downs[index++], term.scale));
      if (!drops) continue;
      // Such a term has one module.
      const Tensor input = dropout(plan, x, term.dropout, token_keys);
      const Tensor narrow = product(plan, input, tracked(*term.down).t());
      const Tensor adapted = frozen_product(plan, input, projection, up) +
                             product(plan, narrow, tracked(*up.weight).t(), term.scale);
      pieces.back() = up.columns_of(y).addcmul(adapted, pieces.back() - 1);
    }
  }
  skip_to(y.size(1));
  Tensor whole = pieces.size() == 1 ? pieces.front() : at::cat(pieces, -1);
  if (drops) return whole;
  return projection.bias ? (projection.bias->value * (1 - whole)).addcmul(y, whole) : y * whole;
}

}  // namespace hone::ops
