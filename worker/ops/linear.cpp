#include "worker/ops/linear.h"

#include "worker/ops/dispatch.h"
#include "worker/ops/product.h"
#include "worker/ops/wide_lora.h"

namespace hone::ops {
namespace {

Tensor linear_plain(const Tensor& x, const Projection& projection, const Tensor& token_keys) {
  const Tensor bias = projection.bias ? tracked(*projection.bias) : Tensor();
  Tensor y = product(x, tracked(*projection.weight).t(), 1, bias);
  for (const LowRank& term : projection.low_rank) {
    const Tensor input = dropout(x, term.dropout, token_keys);
    const Tensors narrow = term.split_ranks(product(input, tracked(*term.down).t()));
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
  const Tensors narrow = term.split_ranks(stacked);
  for (std::size_t i = 0; const LowRank::Up& up : term.ups) {
    add_product(up.columns_of(y), narrow[i++], up.weight->value.t(), term.scale);
  }
  return stacked;
}

void low_rank_backward(const Tensor& d_x, const Tensor& d_y, const Tensor& x, const Tensor& stacked,
                       const LowRank& term, const Tensor& token_keys) {
  const Tensors narrow = term.split_ranks(stacked);
  const Tensor d_stacked = at::zeros_like(stacked);
  const Tensors d_narrow = term.split_ranks(d_stacked);
  for (std::size_t i = 0; i < term.ups.size(); ++i) {
    const Weight& up = *term.ups[i].weight;
    const Tensor d_part = term.ups[i].columns_of(d_y);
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

// The weight's own product. Its backward pass adds the weight's gradient, and gives x's if it is
// wanted.
struct BaseProduct {
  Tensor y;
  std::function<Tensor(const Tensor& d_y)> backward;
};

BaseProduct multiply(const Tensor& x, const Projection& projection, const Tensor& bias) {
  const Weight& weight = *projection.weight;
  return {product(x, weight.value.t(), 1, bias),
          [&weight, kept = weight.trained() ? x : Tensor(),
           needs_d_x = x.requires_grad()](const Tensor& d_y) {
            if (weight.trained()) add_product(weight.grad, d_y.t(), kept);
            return needs_d_x ? product(d_y, weight.value) : Tensor();
          }};
}

BaseProduct multiply_packed(const Tensor& x, const Projection& projection, const Tensor& bias) {
  const auto matrix = [&packed = *projection.packed, dtype = x.scalar_type()] {
    return expand(packed, dtype);
  };
  return {product(x, matrix().t(), 1, bias),
          [matrix, needs_d_x = x.requires_grad()](const Tensor& d_y) {
            return needs_d_x ? product(d_y, matrix()) : Tensor();
          }};
}

BaseProduct multiply_in_fp8(const Tensor& x, const Projection& projection, const Tensor& bias) {
  const Weight& weight = *projection.weight;
  const bool needs_d_x = x.requires_grad();
  if (!weight.trained() && !projection.frozen_fp8)
    projection.frozen_fp8 = to_fp8(weight.value, true, true);
  const Fp8Forms weight8 =
      weight.trained() ? to_fp8(weight.value, true, needs_d_x) : *projection.frozen_fp8;
  const Fp8Forms x8 = to_fp8(x, true, weight.trained());
  return {
      fp8_product(x8.straight, weight8.straight, x.scalar_type(), /*fast=*/true, bias),
      [&weight, needs_d_x, weight_t = weight8.transposed, x_t = x8.transposed](const Tensor& d_y) {
        if (!needs_d_x && !weight.trained()) return Tensor();
        const Fp8Forms d_y8 = to_fp8(d_y, needs_d_x, weight.trained());
        if (weight.trained()) add_fp8_product(weight.grad, d_y8.transposed, x_t);
        return needs_d_x ? fp8_product(d_y8.straight, weight_t, d_y.scalar_type(), /*fast=*/false)
                         : Tensor();
      }};
}

Recording record_linear(const Tensor& x, const Projection& projection, const Tensor& token_keys) {
  const Tensor bias = projection.bias ? projection.bias->value : Tensor();
  const BaseProduct base = (projection.in_fp8        ? multiply_in_fp8
                            : projection.is_packed() ? multiply_packed
                                                     : multiply)(x, projection, bias);
  Tensors stacked;
  for (const LowRank& term : projection.low_rank)
    stacked.push_back(add_low_rank(base.y, x, term, token_keys));

  const auto backward = [&projection, base_backward = base.backward,
                         x = stacked.empty() ? Tensor() : x, stacked,
                         token_keys](const Tensors& d) {
    const Tensor& d_y = d[0];
    const Tensor d_x = base_backward(d_y);
    if (is_trained(projection.bias)) projection.bias->grad.add_(d_y.sum(0, false, at::kFloat));
    for (std::size_t i = 0; const LowRank& term : projection.low_rank) {
      low_rank_backward(d_x, d_y, x, stacked[i++], term, token_keys);
    }
    return Tensors{d_x};
  };
  return {{base.y}, backward};
}

}  // namespace

Tensor linear(const Tensor& x, const Projection& projection, const Tensor& token_keys) {
  // Autograd would not round FP8's gradients, and would keep a 4-bit weight expanded. Their twins
  // are in the casts and the product.
  if (is_plain() && !projection.in_fp8 && !projection.is_packed())
    return linear_plain(x, projection, token_keys);
  const bool trains =
      projection.weight->trained() || is_trained(projection.bias) || !projection.low_rank.empty();
  return record({x}, trains, [&] {
    return projection.weight->margin > 0 ? wide_lora(x, projection)
                                         : record_linear(x, projection, token_keys);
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
