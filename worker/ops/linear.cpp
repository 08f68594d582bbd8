#include "worker/ops/linear.h"

#include "worker/ops/dispatch.h"
#include "worker/ops/product.h"
#include "worker/ops/wide_lora.h"

namespace hone::ops {
namespace {

Tensor linear_plain(const KernelPlan& plan, const Tensor& x, const Projection& projection,
                    const Tensor& token_keys) {
  const Tensor bias = projection.bias ? tracked(*projection.bias) : Tensor();
  Tensor y = product(plan, x, tracked(*projection.weight).t(), 1, bias);
  for (const LowRank& term : projection.low_rank) {
    const Tensor input = dropout(plan, x, term.dropout, token_keys);
    const Tensors narrow = term.split_ranks(product(plan, input, tracked(*term.down).t()));
    for (std::size_t i = 0; const LowRank::Up& up : term.ups) {
      const Tensor update = product(plan, narrow[i++], tracked(*up.weight).t(), term.scale);
      const std::int64_t after = y.size(1) - up.first_column - update.size(1);
      y = y + at::constant_pad_nd(update, {up.first_column, after});
    }
  }
  return y;
}

// Adds the term to y, and returns x Aᵀ for the backward pass.
Tensor add_low_rank(const KernelPlan& plan, const Tensor& y, const Tensor& x, const LowRank& term,
                    const Tensor& token_keys) {
  Tensor stacked = product(plan, dropout(plan, x, term.dropout, token_keys), term.down->value.t());
  const Tensors narrow = term.split_ranks(stacked);
  for (std::size_t i = 0; const LowRank::Up& up : term.ups) {
    add_product(plan, up.columns_of(y), narrow[i++], up.weight->value.t(), term.scale);
  }
  return stacked;
}

void low_rank_backward(const KernelPlan& plan, const Tensor& d_x, const Tensor& d_y,
                       const Tensor& x, const Tensor& stacked, const LowRank& term,
                       const Tensor& token_keys) {
  const Tensors narrow = term.split_ranks(stacked);
  const Tensor d_stacked = at::zeros_like(stacked);
  const Tensors d_narrow = term.split_ranks(d_stacked);
  for (std::size_t i = 0; i < term.ups.size(); ++i) {
    const Weight& up = *term.ups[i].weight;
    const Tensor d_part = term.ups[i].columns_of(d_y);
    add_product(plan, up.grad, d_part.t(), narrow[i], term.scale);
    add_product(plan, d_narrow[i], d_part, up.value, term.scale);
  }
  add_product(plan, term.down->grad, d_stacked.t(), dropout(plan, x, term.dropout, token_keys));
  if (!d_x.defined()) return;
  if (term.dropout.applies(token_keys)) {
    add_dropout(plan, d_x, product(plan, d_stacked, term.down->value), term.dropout, token_keys);
  } else {
    add_product(plan, d_x, d_stacked, term.down->value);
  }
}

// The weight's own product. Its backward pass adds the weight's gradient, and gives x's if it is
// wanted.
struct BaseProduct {
  Tensor y;
  std::function<Tensor(const Tensor& d_y)> backward;
};

BaseProduct multiply(const KernelPlan& plan, const Tensor& x, const Projection& projection,
                     const Tensor& bias) {
  const Weight& weight = *projection.weight;
  return {product(plan, x, weight.value.t(), 1, bias),
          [plan, &weight, kept = weight.trained() ? x : Tensor(),
           needs_d_x = x.requires_grad()](const Tensor& d_y) {
            if (weight.trained()) add_product(plan, weight.grad, d_y.t(), kept);
            return needs_d_x ? product(plan, d_y, weight.value) : Tensor();
          }};
}

// cuBLAS's fast kernels want multiples of a pack, which a vocabulary such as GPT-2's 50,257 is not.
// So the last few outputs get a product of their own, and each row of y starts on a pack.
BaseProduct multiply_aligned(const KernelPlan& plan, const Tensor& x, const Projection& projection,
                             const Tensor& bias) {
  const Weight& weight = *projection.weight;
  const std::int64_t outputs = weight.value.size(0);
  const std::int64_t most = outputs - outputs % kernels::kPack;
  const auto split = [=](const Tensor& whole, int dimension) {
    return whole.split_with_sizes({most, outputs - most}, dimension);
  };
  const Tensors weights = split(weight.value, 0);
  const Tensor y = x.new_empty({x.size(0), most + kernels::kPack}).narrow(1, 0, outputs);
  for (int part = 0; part < 2; ++part) {
    Tensor out = split(y, 1)[part];
    if (bias.defined()) {
      at::addmm_out(out, split(bias, -1)[part], x, weights[part].t());
    } else {
      at::mm_out(out, x, weights[part].t());
    }
  }
  return {y.variable_data(), [=, &weight, kept = weight.trained() ? x : Tensor(),
                              needs_d_x = x.requires_grad()](const Tensor& d_y) {
            const Tensors d = split(d_y, 1);
            for (int part = 0; part < 2 && weight.trained(); ++part)
              add_product(plan, split(weight.grad, 0)[part], d[part].t(), kept);
            if (!needs_d_x) return Tensor();
            Tensor d_x = product(plan, d[0], weights[0]);
            add_product(plan, d_x, d[1], weights[1]);
            return d_x;
          }};
}

BaseProduct multiply_packed(const KernelPlan& plan, const Tensor& x, const Projection& projection,
                            const Tensor& bias) {
  const auto matrix = [plan, &packed = *projection.packed, dtype = x.scalar_type()] {
    return expand(plan, packed, dtype);
  };
  return {product(plan, x, matrix().t(), 1, bias),
          [plan, matrix, needs_d_x = x.requires_grad()](const Tensor& d_y) {
            return needs_d_x ? product(plan, d_y, matrix()) : Tensor();
          }};
}

BaseProduct multiply_in_fp8(const KernelPlan& plan, const Tensor& x, const Projection& projection,
                            const Tensor& bias) {
  const Weight& weight = *projection.weight;
  const bool needs_d_x = x.requires_grad();
  if (!weight.fp8) weight.fp8 = std::make_shared<Fp8Forms>(to_fp8(plan, weight.value, true, true));
  const Fp8Forms& weight8 = *weight.fp8;
  const Fp8Forms x8 = to_fp8(plan, x, true, weight.trained());
  return {fp8_product(plan, x8.straight, weight8.straight, x.scalar_type(), /*fast=*/true, bias),
          [plan, &weight, needs_d_x, weight_t = weight8.transposed,
           x_t = x8.transposed](const Tensor& d_y) {
            if (!needs_d_x && !weight.trained()) return Tensor();
            const Fp8Forms d_y8 = to_fp8(plan, d_y, needs_d_x, weight.trained());
            if (weight.trained()) add_fp8_product(plan, weight.grad, d_y8.transposed, x_t);
            return needs_d_x ? fp8_product(plan, d_y8.straight, weight_t, d_y.scalar_type(),
                                           /*fast=*/false)
                             : Tensor();
          }};
}

auto choose_product(const KernelPlan& plan, const Projection& projection) {
  if (projection.in_fp8) return multiply_in_fp8;
  if (projection.is_packed()) return multiply_packed;
  const std::int64_t outputs = projection.weight->value.size(0);
  const bool is_odd = outputs > kernels::kPack && outputs % kernels::kPack != 0;
  return plan.has(Kernel::kAlignedHead) && projection.is_head && is_odd ? multiply_aligned
                                                                        : multiply;
}

Recording record_linear(const KernelPlan& plan, const Tensor& x, const Projection& projection,
                        const Tensor& token_keys) {
  const Tensor bias = projection.bias ? projection.bias->value : Tensor();
  const BaseProduct base = choose_product(plan, projection)(plan, x, projection, bias);
  Tensors stacked;
  for (const LowRank& term : projection.low_rank)
    stacked.push_back(add_low_rank(plan, base.y, x, term, token_keys));

  const auto backward = [plan, &projection, base_backward = base.backward,
                         x = stacked.empty() ? Tensor() : x, stacked,
                         token_keys](const Tensors& d) {
    const Tensor& d_y = d[0];
    const Tensor d_x = base_backward(d_y);
    if (is_trained(projection.bias)) projection.bias->grad.add_(d_y.sum(0, false, at::kFloat));
    for (std::size_t i = 0; const LowRank& term : projection.low_rank) {
      low_rank_backward(plan, d_x, d_y, x, stacked[i++], term, token_keys);
    }
    return Tensors{d_x};
  };
  return {{base.y}, backward};
}

}  // namespace

Tensor Projection::rows_of_module(const KernelPlan& plan, std::int64_t first,
                                  std::int64_t count) const {
  if (!is_packed()) return weight->value.narrow(0, first, count);
  auto part = packed->begin();
  while (first > 0) first -= part++->rows;
  return expand(plan, {*part}, dtype_of(plan));
}

Tensor linear(const KernelPlan& plan, const Tensor& x, const Projection& projection,
              const Tensor& token_keys) {
  // Autograd would not round FP8's gradients, and would keep a 4-bit weight expanded. Their twins
  // are in the casts and the product.
  if (!plan.has(Kernel::kLinear) && !projection.in_fp8 && !projection.is_packed())
    return linear_plain(plan, x, projection, token_keys);
  const bool trains =
      projection.weight->trained() || is_trained(projection.bias) || !projection.low_rank.empty();
  return record({x}, trains, [&] {
    return projection.weight->margin > 0 && !projection.low_rank.empty()
               ? wide_lora(plan, x, projection)
               : record_linear(plan, x, projection, token_keys);
  })[0];
}

void add_low_rank_(const KernelPlan& plan, const Tensor& y, const Tensor& x,
                   const std::vector<LowRank>& terms, const Tensor& rows) {
  const Tensor inputs = rows.defined() ? x.index_select(0, rows) : x;
  const Tensor sums = rows.defined() ? y.index_select(0, rows) : y;
  for (const LowRank& term : terms) add_low_rank(plan, sums, inputs, term, {});
  if (rows.defined()) y.index_copy_(0, rows, sums);
}

Tensor embedding(const KernelPlan& plan, const Tensor& ids, const Weight& table,
                 std::optional<std::int64_t> padding_index) {
  if (!plan.has(Kernel::kLinear))
    return at::embedding(tracked(table), ids, padding_index.value_or(-1));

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
