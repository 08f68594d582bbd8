// Holds each fused operation to its twin, forward and backward, at sizes that fill no block evenly.
#include <random>

#include "tests/unit/tensors.h"
#include "worker/ops/adamw.h"
#include "worker/ops/cross_entropy.h"
#include "worker/ops/gate.h"
#include "worker/ops/linear.h"
#include "worker/ops/norm.h"
#include "worker/ops/rope.h"

namespace hone::ops {
namespace {

using Shape = std::pair<std::int64_t, std::int64_t>;

class Fused : public testing::TestWithParam<at::ScalarType> {
 protected:
  Tensor input(at::IntArrayRef shape, std::uint64_t seed) const {
    return noise(shape, GetParam(), seed).requires_grad_();
  }
  // Its gradient does not start at zero, since operations must add to it.
  Weight weight(at::IntArrayRef shape, std::uint64_t seed) const {
    return {noise(shape, GetParam(), seed), noise(shape, at::kFloat, seed + 50)};
  }
  void check(const std::function<Tensors(const KernelPlan&)>& compute) const {
    expect_like_twin(GetParam(), compute);
  }
  void SetUp() override {
    if (std::ranges::count(test_dtypes(), GetParam()) == 0) GTEST_SKIP() << "the card lacks it";
  }
};

Tensor keys_for(std::int64_t rows) {
  return at::randint(INT32_MIN, INT32_MAX, {rows}, generator_for(7), at::kInt).to(test_device());
}

// The self-test's own cases, at sizes drawn by a seed and with the tests' narrow tolerances.
class EachKernel : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, EachKernel,
                         testing::ValuesIn(std::vector<std::string>(arch::kKernelNames.begin(),
                                                                    arch::kKernelNames.end())),
                         [](const auto& test) { return test.param; });

TEST_P(EachKernel, FollowsItsTwinOnTheHost) {
  const Kernel kernel = arch::find_kernel(GetParam()).value();
  const arch::Abilities device = test_abilities();
  // ATen has bf16 products on any CPU, if slow ones.
  if (!device.usable.has(kernel) && !(device.is_cpu && kernel == Kernel::kNativeBf16))
    GTEST_SKIP() << "the device lacks it";
  const self_test::Case tried = self_test::case_of(kernel);
  std::mt19937 draw(static_cast<int>(kernel));  // NOLINT(bugprone-random-generator-seed)
  for (const arch::Dtype dtype : self_test::dtypes_for(kernel, device)) {
    const KernelPlan plan = self_test::plan_to_try(kernel, dtype, device, device.usable);
    for (int round = 0; round < 3 * tried.forms; ++round) {
      const self_test::Size size{round < tried.forms ? 1 : static_cast<int>(1 + draw() % 70),
                                 static_cast<int>(16 * (1 + draw() % 11)), round % tried.forms};
      EXPECT_LE(self_test::compare_with_twin(tried, size, plan, test_device()),
                std::max(rounding_of(dtype_of(plan)), tried.least_tolerance))
          << plan.dtype_name() << ", " << size.rows << " by " << size.width << " in form "
          << size.form;
    }
  }
}

TEST_P(Fused, Norms) {
  for (const Shape& shape : {Shape{1, 8}, {3, 1000}, {2, 2056}, {5, 4104}, {1031, 24}}) {
    for (const auto& [with_residual, with_bias] :
         {std::pair(false, false), {true, false}, {true, true}}) {
      SCOPED_TRACE(testing::PrintToString(std::tuple(shape, with_residual, with_bias)));
      check([&](const KernelPlan& plan) {
        const Tensor x = input({shape.first, shape.second}, 1);
        const Tensor residual = with_residual ? input(x.sizes(), 2) : Tensor();
        const Weight scale = weight({shape.second}, 3);
        const Weight bias = weight({shape.second}, 4);
        const Normed normed =
            add_and_norm(plan, x, residual, {&scale, with_bias ? &bias : nullptr, 1e-2});
        backward_from({normed.out, normed.sum});
        return Tensors{normed.out, normed.sum, x.grad(), (with_residual ? residual : x).grad(),
                       scale.grad, bias.grad};
      });
    }
  }
}

TEST(LayerNorm, KeepsTheVarianceOfRowsThatAreFarFromZero) {
  const Weight scale{noise({520}, at::kFloat, 1)};
  const Tensor x = noise({3, 520}, at::kFloat, 2) + 1000;
  const Tensor exact = at::layer_norm(x.to(at::kDouble), {520}, scale.value.to(at::kDouble),
                                      scale.value.to(at::kDouble));
  EXPECT_TRUE(is_close(add_and_norm(tuned_plan(), x, {}, {&scale, &scale, 1e-5}).out,
                       exact.to(at::kFloat), 2e-4));
}

TEST_P(Fused, NormAddsItsOffsetInFp32) {
  // In 16 bits, 1 + weight would round to 1.
  const double small = GetParam() == at::kHalf ? 0x1p-11 : 0x1p-8;
  const Weight scale{at::full({64}, small, test_device()).to(GetParam())};
  const Tensor x = noise({5, 64}, GetParam(), 1);
  const Tensor unit = at::rms_norm(x.cpu().to(at::kDouble), {64}, {}, 0);
  const Tensor wanted = (unit * (1 + small)).to(GetParam());
  for (const KernelPlan& plan : {tuned_plan(GetParam()), plain_plan(GetParam())})
    EXPECT_TRUE(is_close(add_and_norm(plan, x, {}, {.weight = &scale, .offset = 1}).out, wanted,
                         small / 4));
}

TEST_P(Fused, Rope) {
  struct Case {
    std::int64_t tokens, heads, kv_heads, head_dim;
  };
  for (const Case& size :
       {Case{1, 1, 1, 16}, {7, 9, 3, 64}, {5, 4, 1, 80}, {3, 32, 8, 128}, {2, 3, 3, 512}}) {
    for (const bool with_norm : {false, true}) {
      SCOPED_TRACE(testing::PrintToString(std::pair(size.head_dim, with_norm)));
      check([&](const KernelPlan& plan) {
        const Tensor qkv =
            input({size.tokens, (size.heads + 2 * size.kv_heads) * size.head_dim}, 1);
        const Tensor angles = noise({size.tokens, size.head_dim / 2}, at::kFloat, 2);
        const Weight q_norm = weight({size.head_dim}, 3);
        const Weight k_norm = weight({size.head_dim}, 4);
        const HeadLayout layout{size.heads,
                                size.kv_heads,
                                size.head_dim,
                                with_norm ? &q_norm : nullptr,
                                with_norm ? &k_norm : nullptr,
                                1e-2};
        const auto [q, k, v, no_gate] =
            split_and_rotate(plan, qkv, layout, {angles.cos(), angles.sin()});
        backward_from({q, k, v});
        return Tensors{q, k, v, qkv.grad(), q_norm.grad, k_norm.grad};
      });
    }
  }
}

TEST_P(Fused, RopeWithEachOption) {
  struct Case {
    HeadLayout layout;
    std::int64_t pairs;
    bool has_norms = true;
  };
  const std::vector<Case> cases = {
      {{3, 1, 128}, 48, false},
      {{.heads = 3, .kv_heads = 2, .head_dim = 80, .values_are_keys = true, .has_gate = true},
       8,
       false},
      {{.heads = 4, .kv_heads = 2, .head_dim = 256, .norm_offset = 1, .has_gate = true}, 32},
      {{.heads = 2, .kv_heads = 2, .head_dim = 48, .norm_offset = 1, .norms_values = true}, 0},
      {{.heads = 3, .kv_heads = 2, .head_dim = 512, .norms_values = true, .values_are_keys = true},
       256},
      {{.heads = 3, .kv_heads = 2, .head_dim = 96, .values_are_keys = true}, 16},
      {{.heads = 5, .kv_heads = 0, .head_dim = 512, .has_gate = true}, 64},
  };
  for (const Case& tried : cases) {
    // Later layers may add to an output's gradient, and may as well not read that output at all.
    for (const bool reads_last_alone : {false, true}) {
      SCOPED_TRACE(testing::PrintToString(std::pair(&tried - cases.data(), reads_last_alone)));
      check([&](const KernelPlan& plan) {
        HeadLayout layout = tried.layout;
        const Weight q_norm = weight({layout.head_dim}, 3);
        const Weight k_norm = weight({layout.head_dim}, 4);
        layout.q_norm = tried.has_norms ? &q_norm : nullptr;
        layout.k_norm = tried.has_norms && layout.kv_heads > 0 ? &k_norm : nullptr;
        layout.epsilon = 1e-2;
        const Tensor qkv = input({7, projection_width(layout)}, 1);
        const Tensor turns = noise({7, std::max<std::int64_t>(tried.pairs, 1)}, at::kFloat, 2);
        const auto [q, k, v, gate] = split_and_rotate(
            plan, qkv, layout, tried.pairs > 0 ? Angles{turns.cos(), turns.sin()} : Angles());
        Tensors results = {q, k, v, gate};
        std::erase_if(results, std::not_fn(&Tensor::defined));
        Tensors read = reads_last_alone ? Tensors() : results;
        read.push_back(results.back());
        backward_from(read);
        results.insert(results.end(), {qkv.grad(), q_norm.grad, k_norm.grad});
        return results;
      });
    }
  }
}

TEST(Rope, FindsGatesAndValuesWhereTheLayoutSays) {
  const Weight zeros{at::zeros({16}, test_device())};
  const HeadLayout layout{.heads = 2,
                          .kv_heads = 1,
                          .head_dim = 16,
                          .q_norm = &zeros,
                          .k_norm = &zeros,
                          .norm_offset = 2,
                          .norms_values = true,
                          .values_are_keys = true,
                          .has_gate = true};
  const Tensor qkv = noise({3, 80}, at::kFloat, 1);
  const Tensors heads = qkv.chunk(5, 1);
  const auto normed = [&](int head) {
    return at::rms_norm(heads[head].cpu(), {16}, {}, 0).unsqueeze(1);
  };
  for (const KernelPlan& plan : {tuned_plan(), plain_plan()}) {
    const auto [q, k, v, gate] = split_and_rotate(plan, qkv, layout, {});
    expect_all_close({q, k, v, gate},
                     {2 * at::cat({normed(0), normed(2)}, 1), 2 * normed(4), normed(4),
                      at::cat({heads[1], heads[3]}, 1)},
                     rounding_of(at::kFloat));
  }
}

Tensor gated_by_formula(const Tensor& gate_up, Gate gate) {
  const Tensors halves = gate_up.chunk(2, 1);
  if (gate == Gate::kSilu) return at::silu(halves[0]) * halves[1];
  if (gate == Gate::kGeluTanh) return at::gelu(halves[0], "tanh") * halves[1];
  const Tensor cut = gate_up.slice(1, 0, {}, 2).clamp_max(7);
  return (gate_up.slice(1, 1, {}, 2).clamp(-7, 7) + 1) * cut * (1.702 * cut).sigmoid();
}

// Against fp64, since in fp32 the twin's GELU loses digits of 1 + tanh where a gate is negative.
TEST_P(Fused, Gates) {
  for (const Gate gate : {Gate::kSilu, Gate::kGeluTanh, Gate::kClamped}) {
    for (const Shape& shape : {Shape{1, 8}, {3, 1000}, {257, 24}}) {
      SCOPED_TRACE(testing::PrintToString(std::pair(static_cast<int>(gate), shape)));
      const Tensor gate_up = input({shape.first, 2 * shape.second}, 1);
      const Tensor exact = gate_up.detach().cpu().to(at::kDouble).requires_grad_();
      const Tensor out = gated(tuned_plan(GetParam()), gate_up * 8, gate);
      const Tensor wanted = gated_by_formula(exact * 8, gate);
      const Tensor d_out = noise(out.sizes(), GetParam(), 2);
      out.backward(d_out);
      wanted.backward(d_out.cpu().to(at::kDouble));
      expect_all_close({out, gate_up.grad()}, {wanted.to(GetParam()), exact.grad().to(GetParam())},
                       rounding_of(GetParam()));
    }
  }
}

TEST(ClampedGate, HasAGradientUpToItsLimitsAndKeepsNaNs) {
  for (const KernelPlan& plan : {tuned_plan(), plain_plan()}) {
    const Tensor gate_up = at::tensor({7.F, 7.F, 8.F, -7.F, -8.F, 8.F, 1.F, -8.F})
                               .repeat({1, 2})
                               .to(test_device())
                               .requires_grad_();
    const Tensor out = gated(plan, gate_up, Gate::kClamped);
    EXPECT_NEAR(out[0][1].item<float>(), -6 * 7, 1e-3);
    out.sum().backward();
    EXPECT_TRUE(gate_up.grad().cpu().ne(0).equal(
        at::tensor({1, 1, 0, 1, 1, 0, 1, 0}).repeat({1, 2}).ne(0)));
    const Tensor holed = at::tensor({NAN, 1.F, 1.F, NAN}).repeat({1, 4}).to(test_device());
    EXPECT_TRUE(gated(plan, holed, Gate::kClamped).cpu().isnan().all().item<bool>());
  }
}

TEST_P(Fused, SigmoidGateOnRowsWithAStride) {
  // Rows that start at column 3 are not aligned, and are copied.
  for (const std::int64_t start : {0, 3, 16}) {
    check([&](const KernelPlan& plan) {
      const Tensor x = input({37, 72}, 1);
      const Tensor wider = input({37, 96}, 2);
      const Tensor out = sigmoid_gated(plan, x, (wider * 4).narrow(1, start, 72));
      backward_from({out});
      return Tensors{out, x.grad(), wider.grad()};
    });
  }
}

TEST(CrossEntropy, WithASoftCapHasTheGradientOfTheRawLogits) {
  constexpr double kCap = 30;
  const Tensor labels = at::tensor({0, 500, 1002}, at::kInt);
  // From logits that the cap leaves almost alone to those that it flattens.
  for (const double deviation : {0.1, 4.0, 100.0}) {
    const Tensor raw = noise({3, 1003}, at::kFloat, 1) * deviation;
    const Tensor exact = raw.cpu().to(at::kDouble).requires_grad_();
    const Tensor losses = at::cross_entropy_loss(kCap * (exact / kCap).tanh(), labels.to(at::kLong),
                                                 {}, at::Reduction::None, -100, 0.1);
    (3 * losses.sum()).backward();
    for (const KernelPlan& plan : {tuned_plan(), plain_plan()}) {
      SCOPED_TRACE(testing::PrintToString(std::pair(deviation, plan.describe())));
      const Tensor logits = raw.clone();
      const Tensor got = cross_entropy_(plan, logits, labels.to(test_device()), 0.1,
                                        at::full({}, 3.0, test_device()), kCap);
      expect_all_close({got, logits}, {losses.to(at::kFloat), exact.grad().to(at::kFloat)},
                       rounding_of(at::kFloat));
    }
  }
}

TEST_P(Fused, CrossEntropy) {
  for (const std::int64_t vocabulary : {2, 8, 1025, 8200, 50257}) {
    for (const double smoothing : {0.0, 0.1}) {
      SCOPED_TRACE(testing::PrintToString(std::pair(vocabulary, smoothing)));
      check([&](const KernelPlan& plan) {
        const Tensor logits = noise({3, vocabulary}, GetParam(), 1) * 3 + 10;
        const Tensor labels =
            at::tensor({0L, vocabulary / 2, vocabulary - 1}).to(test_device(), at::kInt);
        const Tensor before = logits.clone();
        const Tensor measured = cross_entropy_(plan, logits, labels, smoothing, {});
        EXPECT_TRUE(logits.equal(before));
        const Tensor losses =
            cross_entropy_(plan, logits, labels, smoothing, at::full({}, 3.0, test_device()));
        return Tensors{measured, losses, logits};
      });
    }
  }
}

TEST_P(Fused, DropoutHasItsTwinsMask) {
  for (const Shape& shape : {Shape{1, 8}, {3, 1000}, {257, 24}}) {
    check([&](const KernelPlan& plan) {
      const Tensor x = input({shape.first, shape.second}, 1);
      const Tensor out = dropout(plan, x, Dropout::at("site", 0.3), keys_for(shape.first));
      backward_from({out});
      return Tensors{out, out.eq(0).to(at::kFloat), x.grad()};
    });
  }
}

TEST_P(Fused, AdamW) {
  for (const std::int64_t count : {kAlignment, 17 * kAlignment}) {
    const auto compute = [&](const KernelPlan& plan, at::Device device) {
      const auto scalar = [&](double value) { return at::full({}, value, device); };
      const Tensor master = noise({count}, at::kFloat, 1).to(device);
      const Trained buffers{master, master.to(GetParam()), at::zeros_like(master)};
      const Tensors moments = {at::zeros_like(master), at::zeros_like(master)};
      Tensors results;
      for (const int number : {1, 2, 3, 3, 5000}) {
        const bool skip = results.size() == 2;
        buffers.gradient.copy_(noise({count}, at::kFloat, 10 + results.size()) *
                               (skip ? INFINITY : 1));
        const Tensor before = master.clone();
        adamw_(plan, buffers, moments[0], moments[1], {0.9, 0.999, 1e-3, 0.1},
               {scalar(0.5), scalar(4), scalar(number), scalar(skip)});
        results.push_back(master - before);
        EXPECT_EQ(master.equal(before), skip);
        EXPECT_TRUE(buffers.working.equal(master.to(GetParam())));
        EXPECT_FALSE(buffers.gradient.any().item<bool>());
      }
      results.insert(results.end(), moments.begin(), moments.end());
      for (Tensor& result : results) result = result.cpu();
      return results;
    };
    // The host's twin is ATen's own AdamW.
    for (const KernelPlan& plan : {tuned_plan(GetParam()), plain_plan(GetParam())})
      expect_all_close(compute(plan, test_device()), compute({}, at::kCPU),
                       rounding_of(at::kFloat));
  }
}

TEST(SumOfSquares, KeepsItsDigitsOverMillionsOfValues) {
  const Tensors buffers = {noise({kAlignment}, at::kFloat, 1),
                           noise({20'001 * kAlignment}, at::kFloat, 2) + 1};
  EXPECT_TRUE(is_close(sum_of_squares(tuned_plan(), buffers),
                       at::cat(buffers).to(at::kDouble).square().sum(), 1e-8));
}

TEST(Dropout, DropsItsShareIndependently) {
  const Tensor ones = at::ones({500, 400}, test_device());
  const Tensor first = dropout(tuned_plan(), ones, Dropout::at("first", 0.25), keys_for(500));
  const Tensor second = dropout(tuned_plan(), ones, Dropout::at("second", 0.25), keys_for(500));
  const auto share = [](const Tensor& dropped) {
    return dropped.to(at::kDouble).mean().item<double>();
  };
  const Tensor gone = first.eq(0);
  EXPECT_NEAR(first.mean().item<double>(), 1, 0.005);
  EXPECT_NEAR(share(gone), 0.25, 0.004);
  for (const Tensor& other : {second.eq(0), gone.roll(1, 0), gone.roll(1, 1)}) {
    EXPECT_NEAR(share(gone.logical_and(other)), 0.25 * 0.25, 0.003);
  }
}

TEST_P(Fused, LinearWithLowRankTerms) {
  for (const double probability : {0.0, 0.25}) {
    check([&](const KernelPlan& plan) {
      const Tensor x = input({13, 24}, 1);
      const std::array weights = {weight({40, 24}, 2), weight({40}, 3), weight({6, 24}, 4),
                                  weight({16, 3}, 5), weight({7, 3}, 6)};
      const LowRank term{
          &weights[2], {{&weights[3], 0}, {&weights[4], 33}}, 0.5, Dropout::at("x", probability)};
      const Projection projection{&weights[0], &weights[1], {term}};
      const Tensor y = linear(plan, x, projection, keys_for(13));
      backward_from({y});
      Tensors results = {y, x.grad()};
      for (const Weight& each : weights) results.push_back(each.grad);
      return results;
    });
  }
}

TEST_P(Fused, EmbeddingSparesThePaddingRow) {
  check([&](const KernelPlan& plan) {
    const Weight table = weight({9, 16}, 1);
    const Tensor before = table.grad.clone();
    const Tensor rows =
        embedding(plan, at::tensor({3, 8, 3, 5, 0, 5}, at::kInt).to(test_device()), table, 5);
    backward_from({rows});
    EXPECT_TRUE(table.grad[5].equal(before[5]));
    return Tensors{rows, table.grad - before};
  });
}

constexpr std::array kDtypes = {at::kFloat, at::kBFloat16, at::kHalf};

INSTANTIATE_TEST_SUITE_P(, Fused, testing::ValuesIn(kDtypes), testing::PrintToStringParamName());

}  // namespace
}  // namespace hone::ops
