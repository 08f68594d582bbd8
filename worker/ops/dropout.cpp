#include "worker/ops/dropout.h"

#include "worker/ops/dispatch.h"
#include "worker/ops/random.h"

namespace hone::ops {
namespace {

std::int32_t threshold_of(const Dropout& where) {
  return static_cast<std::int32_t>(std::ldexp(where.probability - 0.5, 32));
}

float gain_of(const Dropout& where) { return static_cast<float>(1 / (1 - where.probability)); }

// For each value of x, any int32 with the same chance.
Tensor draws_for(const Tensor& x, std::uint32_t site, const Tensor& token_keys) {
  const Tensor columns =
      at::arange(x.size(1), token_keys.options()).add_(static_cast<std::int32_t>(site));
  return scramble(token_keys.unsqueeze(1).bitwise_xor(scramble(columns)));
}

Tensor apply_plain(const Tensor& x, const Dropout& where, const Tensor& token_keys) {
  return x.mul(draws_for(x, where.site, token_keys).ge(threshold_of(where))).mul_(gain_of(where));
}

// Adds to `sum` if that is defined.
Tensor apply_kernel(const Tensor& input, const Dropout& where, const Tensor& token_keys,
                    const Tensor& sum = {}) {
  const Tensor x = input.contiguous();
  const Tensor keys = token_keys.contiguous();
  Tensor out = sum.defined() ? sum : at::empty_like(x);
  run_kernel(kernels::Dropout{.element = element_of(x),
                              .rows = x.size(0),
                              .width = static_cast<int>(x.size(1)),
                              .site = where.site,
                              .threshold = threshold_of(where),
                              .gain = gain_of(where),
                              .row_keys = keys.data_ptr<std::int32_t>(),
                              .x = data_of(x),
                              .out = data_of(out),
                              .adds = sum.defined()},
             x, x.size(0));
  return out;
}

}  // namespace

Tensor scramble(const Tensor& bits) {
  // A right shift copies the sign, and so needs a mask.
  const auto round = [&](int shift, std::uint32_t multiplier) {
    bits.bitwise_xor_(bits.bitwise_right_shift(shift).bitwise_and_((1 << (32 - shift)) - 1));
    bits.mul_(static_cast<std::int32_t>(multiplier));
  };
  round(16, kernels::kScrambleFirst);
  round(15, kernels::kScrambleSecond);
  return bits;
}

Dropout Dropout::at(std::string_view name, double probability) {
  return {probability, static_cast<std::uint32_t>(derive(0, name))};
}

Tensor dropout(const KernelPlan& plan, const Tensor& x, const Dropout& where,
               const Tensor& token_keys) {
  if (!where.applies(token_keys)) return x;
  if (!takes(plan, Kernel::kDropout, x)) return apply_plain(x, where, token_keys);
  return record({x}, false, [&]() -> Recording {
    return {{apply_kernel(x, where, token_keys)},
            [=](const Tensors& d) { return Tensors{apply_kernel(d[0], where, token_keys)}; }};
  })[0];
}

Tensor with_noise(const Tensor& x, const Tensor& bounds, const Tensor& token_keys) {
  const Tensor draws = draws_for(x, Dropout::at("noise", 0).site, token_keys);
  return x + (draws * (bounds.unsqueeze(1) * 0x1p-31)).to(x.scalar_type());
}

void add_dropout(const KernelPlan& plan, const Tensor& sum, const Tensor& x, const Dropout& where,
                 const Tensor& token_keys) {
  if (takes(plan, Kernel::kDropout, x)) {
    apply_kernel(x, where, token_keys, sum);
  } else {
    sum.add_(apply_plain(x, where, token_keys));
  }
}

}  // namespace hone::ops
