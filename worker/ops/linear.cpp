#include "worker/ops/linear.h"

#include "worker/ops/dispatch.h"

namespace hone::ops {
namespace {

// Most CPUs have no half-precision products. Widening the operands and rounding the result gives
// what a GPU's do, which also sum in fp32.
Tensor widened(const Tensor& x) { return x.is_cpu() ? x.to(at::kFloat) : x; }

// scale * a b + bias
Tensor product(const Tensor& a, const Tensor& b, double scale = 1, const Tensor& bias = {}) {
  Tensor result = bias.defined() ? at::addmm(widened(bias), widened(a), widened(b))
                                 : at::mm(widened(a), widened(b));
  if (scale != 1) result = result * scale;
  return result.to(a.scalar_type());
}

// sum += scale * a b. The sum may be fp32 when the operands are not.
void add_product(Tensor sum, const Tensor& a, const Tensor& b, double scale = 1) {
  const bool fp32_sum = sum.scalar_type() == at::kFloat;
  if (sum.is_cuda() && has_kernels(sum.device()) && fp32_sum && a.scalar_type() != at::kFloat) {
    at::addmm_out(sum, sum, a, b, at::kFloat, 1, scale);
  } else if (fp32_sum || !sum.is_cpu()) {
    sum.addmm_(a.to(sum.scalar_type()), b.to(sum.scalar_type()), 1, scale);
  } else {
    sum.copy_(at::addmm(widened(sum), widened(a), widened(b), 1, scale));
  }
}

Tensor columns_of(const Tensor& y, const LowRank::Up& up) {
  return y.narrow(1, up.first_column, up.weight->value.size(0));
}

Tensors split_ranks(const Tensor& stacked, const LowRank& term) {
  return stacked.chunk(std::ssize(term.ups), 1);
}

Tensor linear_plain(const Tensor& x, const Projection& projection, const Tensor& token_keys) {
  const Tensor bias = projection.bias ? tracked(*projection.bias) : Tensor();
  Tensor y = product(x, tracked(*projection.weight).t(), 1, bias);
  for (const LowRank& term : projection.low_rank) {
    const Tensor input = dropout(x, term.dropout, token_keys);
    const Tensors narrow = split_ranks(product(input, tracked(*term.down).t()), term);
    for (std::size_t i = 0; const LowRank::Up& up : term.ups) {
      const Tensor update = product(narrow[i++], tracked(*up.weight).t(), term.scale);
      const std::int64_t after = y.size(1) - up.first_column - update.size(1);
      y = y + at::constant_pad_nd(update, {up.first_column, after});
    }
  }
  return y;
}

// Adds the term to y, and returns x Aᵀ for the backward pass.
Tensor add_low_rank(const Tensor& y, const Tensor& x, const LowRank& term,
                    const Tensor& token_keys) {
  Tensor stacked = product(dropout(x, term.dropout, token_keys), term.down->value.t());
  const Tensors narrow = split_ranks(stacked, term);
  for (std::size_t i = 0; const LowRank::Up& up : term.ups) {
    add_product(columns_of(y, up), narrow[i++], up.weight->value.t(), term.scale);
  }
  return stacked;
}

void low_rank_backward(const Tensor& d_x, const Tensor& d_y, const Tensor& x, const Tensor& stacked,
                       const LowRank& term, const Tensor& token_keys) {
  const Tensors narrow = split_ranks(stacked, term);
  const Tensor d_stacked = at::zeros_like(stacked);
  const Tensors d_narrow = split_ranks(d_stacked, term);
  for (std::size_t i = 0; i < term.ups.size(); ++i) {
    const Weight& up = *term.ups[i].weight;
    const Tensor d_part = columns_of(d_y, term.ups[i]);
    add_product(up.grad, d_part.t(), narrow[i], term.scale);
    add_product(d_narrow[i], d_part, up.value, term.scale);
  }
  add_product(term.down->grad, d_stacked.t(), dropout(x, term.dropout, token_keys));
  if (!d_x.defined()) return;
  if (term.dropout.applies(token_keys)) {
    d_x.add_(dropout(product(d_stacked, term.down->value), term.dropout, token_keys));
  } else {
    add_product(d_x, d_stacked, term.down->value);
  }
}

}  // namespace

Tensor linear(const Tensor& x, const Projection& projection, const Tensor& token_keys) {
  if (is_plain()) return linear_plain(x, projection, token_keys);

  const Weight& weight = *projection.weight;
  const bool needs_x = weight.trained() || !projection.low_rank.empty();
  return record({x}, needs_x || is_trained(projection.bias), [&]() -> Recording {
    const Tensor bias = projection.bias ? projection.bias->value : Tensor();
    const Tensor y = product(x, weight.value.t(), 1, bias);
    Tensors stacked;
    for (const LowRank& term : projection.low_rank) {
      stacked.push_back(add_low_rank(y, x, term, token_keys));
    }

    const auto backward = [&projection, &weight, x = needs_x ? x : Tensor(),
                           needs_d_x = x.requires_grad(), stacked, token_keys](const Tensors& d) {
      const Tensor& d_y = d[0];
      const Tensor d_x = needs_d_x ? product(d_y, weight.value) : Tensor();
      if (weight.trained()) add_product(weight.grad, d_y.t(), x);
      if (is_trained(projection.bias)) projection.bias->grad.add_(d_y.sum(0, false, at::kFloat));
      for (std::size_t i = 0; const LowRank& term : projection.low_rank) {
        low_rank_backward(d_x, d_y, x, stacked[i++], term, token_keys);
      }
      return Tensors{d_x};
    };
    return {{y}, backward};
  })[0];
}

Tensor embedding(const Tensor& ids, const Weight& table,
                 std::optional<std::int64_t> padding_index) {
  if (is_plain()) return at::embedding(tracked(table), ids, padding_index.value_or(-1));

  // ATen's backward pass makes a whole new table; this one touches only the rows that were used.
  const auto backward = [ids, grad = table.grad, padding_index](const Tensors& d) {
    Tensor rows = d[0].to(at::kFloat);
    if (padding_index) rows = rows.masked_fill(ids.eq(*padding_index).unsqueeze(1), 0);
    grad.index_add_(0, ids, rows);
    return Tensors{};
  };
  return record({ids}, table.trained(),
                [&] { return Recording{{table.value.index_select(0, ids)}, backward}; })[0];
}

}  // namespace hone::ops
