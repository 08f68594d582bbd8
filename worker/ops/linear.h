#pragma once

#include <optional>
#include <vector>

#include "worker/ops/autograd.h"
#include "worker/ops/dropout.h"
#include "worker/ops/fp8.h"
#include "worker/ops/nf4.h"

namespace hone::ops {

// LoRA's term, scale * dropout(x) Aᵀ Bᵀ, for some of a product's columns. Projections that read the
// same input stack their A's, so that it is read once.
struct LowRank {
  struct Up {
    // B, [columns, rank]. It takes the next `rank` rows of `down`.
    const Weight* weight;
    std::int64_t first_column;
    // For dora.h; null without it.
    const Weight* magnitudes = nullptr;

    Tensor columns_of(const Tensor& y) const {
      return y.narrow(1, first_column, weight->value.size(0));
    }
  };

  const Weight* down;
  std::vector<Up> ups;
  double scale;
  Dropout dropout;

  // The columns of x Aᵀ for each of `ups`.
  Tensors split_ranks(const Tensor& stacked) const { return stacked.chunk(std::ssize(ups), 1); }
};

// It and its weights must outlive the backward pass.
struct Projection {
  // [out, in]
  const Weight* weight = nullptr;
  const Weight* bias = nullptr;
  std::vector<LowRank> low_rank;
  // Unless it is null or empty, it stands for the weight, and is expanded for each product.
  const PackedMatrix* packed = nullptr;
  // The weight's own products are in FP8. The low-rank terms never are.
  bool in_fp8 = false;
  // Its reader takes rows with a stride, which keeps them aligned whatever their width.
  bool is_head = false;

  bool is_packed() const { return packed && !packed->empty(); }
  // The weight's rows for one of the modules that it fuses, which begin at `first`.
  Tensor rows_of_module(const KernelPlan& plan, std::int64_t first, std::int64_t count) const;
};

// x Wᵀ + bias + the low-rank terms, which are added in place.
Tensor linear(const KernelPlan& plan, const Tensor& x, const Projection& projection,
              const Tensor& token_keys);

// Adds further terms to its result: to the int64 `rows`, or if those are undefined to all. It is
// for passes without gradients.
void add_low_rank_(const KernelPlan& plan, const Tensor& y, const Tensor& x,
                   const std::vector<LowRank>& terms, const Tensor& rows);

// The table's rows. The row `padding_index`, if there is one, gets no gradient.
Tensor embedding(const KernelPlan& plan, const Tensor& ids, const Weight& table,
                 std::optional<std::int64_t> padding_index);

}  // namespace hone::ops
