// The kernels for 4-bit weights and 8-bit moments, against their twins. tests/test_quantisation.py
// and tests/test_optimizers.py hold the twins to bitsandbytes.
#include "tests/unit/tensors.h"
#include "worker/ops/adamw.h"
#include "worker/ops/nf4.h"

namespace hone::ops {
namespace {

using Format = PackedRows::Format;

class Quantised : public testing::TestWithParam<at::ScalarType> {
  void SetUp() override {
    if (std::ranges::count(test_dtypes(), GetParam()) == 0) GTEST_SKIP() << "the device lacks it";
  }
};
INSTANTIATE_TEST_SUITE_P(, Quantised, testing::Values(at::kFloat, at::kBFloat16, at::kHalf));

PackedRows packed(const Tensor& matrix, Format format, at::ScalarType dtype) {
  PackedRows rows{format, matrix.size(0), matrix.size(1)};
  rows.place_alone(matrix.device(), dtype);
  rows.assign(plain_plan(), matrix, dtype);
  return rows;
}

TEST(Codebook, TakesTheNearestValue) {
  for (const auto kind :
       {Codebook::Kind::kNf4, Codebook::Kind::kSigned, Codebook::Kind::kUnsigned}) {
    const Codebook& book = Codebook::of(kind, test_device());
    const Tensor bounds = (book.values().slice(0, 0, -1) + book.values().slice(0, 1)) / 2;
    const Tensor spread = noise({50'000}, at::kFloat, 1).tanh().pow(9);
    const Tensor values = at::cat({book.values(), bounds, bounds.nextafter(bounds + 1), spread});
    EXPECT_TRUE(book.encode(values.unsqueeze(0))
                    .codes[0]
                    .to(at::kLong)
                    .equal(at::bucketize(values, bounds)));
  }
}

TEST_P(Quantised, Nf4ExpandsToTheTwinsBits) {
  const Tensors parts = noise({300, 96}, at::kFloat, 1).split_with_sizes({2, 200, 90, 8});
  const PackedMatrix matrix = {packed(parts[0] * 0, Format::kNested, GetParam()),
                               packed(parts[1], Format::kNested, GetParam()),
                               packed(parts[2], Format::kNf4, GetParam()),
                               packed(parts[3], Format::kDense, GetParam())};
  const Tensor tuned = expand(tuned_plan(), matrix, GetParam());

  EXPECT_TRUE(tuned.equal(expand(plain_plan(), matrix, GetParam())));
  EXPECT_FALSE(tuned.slice(0, 0, 2).any().item<bool>());
  EXPECT_TRUE(is_close(tuned.slice(0, 2).to(at::kFloat), at::cat(parts).slice(0, 2), 0.1));
}

TEST_P(Quantised, AdamWFollowsItsTwin) {
  if (test_device().is_cpu()) GTEST_SKIP() << "the device lacks it";
  for (const std::int64_t count : {256, 9 * 256 + 40}) {
    const auto compute = [&](const KernelPlan& plan, at::Device device) {
      const auto scalar = [&](double value) { return at::full({}, value, device); };
      const Tensor master = noise({count}, at::kFloat, 1).to(device);
      const Trained trained{master, master.to(GetParam()), at::zeros_like(master)};
      const std::array moments = {Coded::zeros(count, device), Coded::zeros(count, device)};
      Tensors results;
      for (const int number : {1, 2, 3, 3}) {
        const bool skip = results.size() == 2;
        trained.gradient.copy_(noise({count}, at::kFloat, 10 + results.size()) *
                               (skip ? INFINITY : 1));
        const Tensor before = master.clone();
        adamw_8bit_(plan, trained, moments[0], moments[1], {0.9, 0.999, 1e-3, 0.1},
                    {scalar(0.5), scalar(4), scalar(number), scalar(skip)});
        results.push_back((master - before).cpu());
        EXPECT_EQ(master.equal(before), skip);
        EXPECT_TRUE(trained.working.equal(master.to(GetParam())));
        EXPECT_FALSE(trained.gradient.any().item<bool>());
      }
      for (const Coded& moment : moments)
        results.insert(results.end(), {moment.codes.cpu(), moment.scales.cpu()});
      return results;
    };
    // A last bit may tip a value into the next code.
    const Tensors twin = compute({}, at::kCPU);
    for (const KernelPlan& plan : {tuned_plan(), plain_plan()}) {
      const Tensors got = compute(plan, test_device());
      for (std::size_t i = 0; i < twin.size(); ++i) {
        const Tensor alike = at::isclose(got[i].to(at::kFloat), twin[i].to(at::kFloat), 1e-5, 1e-6);
        EXPECT_GT(alike.to(at::kFloat).mean().item<float>(), 0.998) << "result " << i;
      }
    }
  }
}

}  // namespace
}  // namespace hone::ops
