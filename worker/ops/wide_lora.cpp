#include "worker/ops/wide_lora.h"

#include "worker/ops/product.h"

namespace hone::ops {
namespace {

// [x | x margin], in x's own storage if that has the room.
Tensor extended(const KernelPlan& plan, const Tensor& x, const Tensor& margin) {
  const std::int64_t width = x.size(1) + margin.size(1);
  const bool has_room = x.stride(0) == width && x.stride(1) == 1 && x.storage_offset() == 0 &&
                        x.storage().nbytes() == x.size(0) * width * x.itemsize();
  if (!has_room) return at::cat({x, product(plan, x, margin)}, 1);
  Tensor wide = x.variable_data().as_strided({x.size(0), width}, {width, 1});
  wide.slice(1, x.size(1)).copy_(product(plan, x, margin));
  return wide;
}

}  // namespace

Recording wide_lora(const KernelPlan& plan, const Tensor& x, const Projection& projection) {
  const Weight& weight = *projection.weight;
  const LowRank& term = projection.low_rank.front();
  const std::int64_t outputs = weight.value.size(0);
  const std::int64_t inputs = weight.value.size(1);
  const std::int64_t ranks = term.down->value.size(0);
  // Autograd must not take writes to the margin for changes to the weights that share its buffer.
  const Tensor whole = weight.with_margin().variable_data();
  const Tensor for_outputs = whole.slice(0, 0, outputs);
  const Tensor for_inputs = whole.slice(1, 0, inputs);
  const Tensor ups = for_outputs.slice(1, inputs);
  const Tensor down = for_inputs.slice(0, outputs);

  down.slice(0, 0, ranks).copy_(term.down->value);
  const Tensors ups_by_rank = term.split_ranks(ups.slice(1, 0, ranks));
  for (std::size_t i = 0; const LowRank::Up& up : term.ups) {
    Tensor block = up.columns_of(ups_by_rank[i++].t()).t();
    at::mul_out(block, up.weight->value, at::scalar_tensor(term.scale, at::kFloat));
  }

  const Tensor wide_x = extended(plan, x, down.t());
  const Tensor y = product(plan, wide_x, for_outputs.t(), 1,
                           projection.bias ? projection.bias->value : Tensor());
  const auto backward = [=, &term, needs_d_x = x.requires_grad()](const Tensors& d) {
    const Tensor wide_d_y = extended(plan, d[0], ups);
    const Tensors narrow = term.split_ranks(wide_x.narrow(1, inputs, ranks));
    for (std::size_t i = 0; const LowRank::Up& up : term.ups) {
      add_product(plan, up.weight->grad, up.columns_of(d[0]).t(), narrow[i++], term.scale);
    }
    add_product(plan, term.down->grad, wide_d_y.narrow(1, outputs, ranks).t(),
                wide_x.slice(1, 0, inputs));
    return Tensors{needs_d_x ? product(plan, wide_d_y, for_inputs) : Tensor()};
  };
  return {{y}, backward};
}

}  // namespace hone::ops
