#include "worker/ops/fp8.h"

#include "tests/unit/tensors.h"
#include "worker/ops/gate.h"
#include "worker/ops/linear.h"

namespace hone::ops {
namespace {

using Shape = std::pair<std::int64_t, std::int64_t>;

Tensor numbers_of(const Fp8Matrix& matrix) {
  const Tensor values = matrix.values.to(at::kFloat);
  return matrix.scale.defined() ? values * matrix.scale : values;
}

// The twins, on a device without FP8.
KernelPlan fp8_plan() {
  KernelPlan plan = plain_plan(at::kBFloat16);
  plan.kernels.set(Kernel::kFp8, test_abilities().usable.has(Kernel::kFp8));
  return plan;
}

Tensor rounded(const Tensor& x, const KernelPlan& plan = fp8_plan()) {
  return numbers_of(to_fp8(plan, x, true, false).straight);
}

Tensor row_of(std::vector<float> values) {
  values.resize(kernels::kFp8Pack);
  return at::tensor(values).unsqueeze(0).to(test_device());
}

TEST(Fp8, KeepsThreeBitsAndRoundsTiesToEven) {
  EXPECT_TRUE(rounded(row_of({448, 17, 19, -21, 0.002, 0.0009}))
                  .equal(row_of({448, 16, 20, -20, 0x1p-9, 0})));
  // Past 448 the scale doubles, and nothing saturates.
  EXPECT_TRUE(rounded(row_of({480, 1, 0.0019})).equal(row_of({480, 1, 0})));
  EXPECT_TRUE(rounded(row_of({})).equal(row_of({})));
}

TEST(Fp8, DoesNotHideAnOverflow) {
  for (const float bad : {INFINITY, -INFINITY, NAN}) {
    EXPECT_FALSE(rounded(row_of({1, bad})).isfinite().all().item<bool>()) << bad;
  }
}

TEST(Fp8, TheKernelRoundsExactlyAsItsTwin) {
  if (!fp8_plan().has(Kernel::kFp8)) GTEST_SKIP() << "the device lacks it";
  for (const at::ScalarType dtype : {at::kFloat, at::kBFloat16}) {
    for (const Shape& shape : {Shape{1, 16}, {17, 48}, {64, 64}, {131, 208}}) {
      for (const double size : {1e-12, 1.0, 3e9}) {
        SCOPED_TRACE(testing::PrintToString(std::tuple(dtype, shape, size)));
        // Magnitudes that spread into FP8's subnormal range.
        const Tensor x =
            (noise({shape.first, shape.second}, at::kFloat, 1).pow(3) * size).to(dtype);
        const Fp8Forms forms = to_fp8(fp8_plan(), x, true, true);
        const Tensor only_transposed = numbers_of(to_fp8(fp8_plan(), x, false, true).transposed);
        const Tensor twins = rounded(x, plain_plan());
        const Tensor filled =
            at::constant_pad_nd(twins.t(), {0, -shape.first & (kernels::kFp8Pack - 1)});
        EXPECT_TRUE(numbers_of(forms.straight).equal(twins));
        EXPECT_TRUE(numbers_of(forms.transposed).equal(filled));
        EXPECT_TRUE(only_transposed.equal(filled));
      }
    }
  }
}

TEST(Fp8, MaximaAreNotTrustedOnceTheMatrixHasChanged) {
  if (!fp8_plan().has(Kernel::kFp8)) GTEST_SKIP() << "the device lacks it";
  KernelPlan plan = fp8_plan();
  plan.kernels.set(Kernel::kSwiglu);
  const Tensor activated = gated(plan, noise({5, 64}, at::kBFloat16, 1), Gate::kSilu);
  ASSERT_NE(maxima_of(activated), nullptr);
  EXPECT_EQ(maxima_of(activated.slice(0, 0, 4)), nullptr);
  activated.mul_(64);
  EXPECT_TRUE(rounded(activated).equal(rounded(activated.clone())));
}

// On a card, these are cuBLAS's FP8 products.
TEST(Fp8, AllThreeProductsTakeRoundedOperands) {
  if (test_device().is_cuda() && !fp8_plan().has(Kernel::kFp8)) GTEST_SKIP() << "needs FP8";
  for (const bool trained : {false, true}) {
    const Tensor x = noise({37, 48}, at::kBFloat16, 1).requires_grad_();
    const Tensor d_y = noise({37, 80}, at::kBFloat16, 2) * 1e-6;
    const Tensor earlier = noise({80, 48}, at::kFloat, 3) * 1e-6;
    const Weight weight{noise({80, 48}, at::kBFloat16, 4), trained ? earlier.clone() : Tensor()};
    const Weight bias{noise({80}, at::kBFloat16, 5), {}};
    const Projection projection{.weight = &weight, .bias = &bias, .in_fp8 = true};
    const Tensor y = linear(fp8_plan(), x, projection, {});
    y.backward(d_y);

    const auto [x8, w8, d_y8] =
        std::tuple(rounded(x.detach()), rounded(weight.value), rounded(d_y));
    const double rounding = rounding_of(at::kBFloat16);
    EXPECT_TRUE(is_close(y.to(at::kFloat), x8.mm(w8.t()) + bias.value, rounding));
    EXPECT_TRUE(is_close(x.grad().to(at::kFloat), d_y8.mm(w8), rounding));
    EXPECT_FALSE(is_close(x.grad().to(at::kFloat),
                          d_y.to(at::kFloat).mm(weight.value.to(at::kFloat)), rounding));
    if (trained) {
      EXPECT_TRUE(is_close(weight.grad, earlier + d_y8.t().mm(x8), rounding));
    }
  }
}

}  // namespace
}  // namespace hone::ops
