// Routing and the experts, on every path, against their definition for one token at a time in fp64.
#include "worker/ops/experts.h"

#include <torch/csrc/autograd/autograd.h>

#include "tests/unit/tensors.h"

namespace hone::ops {
namespace {

std::vector<KernelPlan> plans_for_experts(at::ScalarType dtype) {
  std::vector plans = {plain_plan(dtype), tuned_plan(dtype)};
  const KernelPlan variant = tuned_plan(dtype, {Kernel::kCutlassProducts});
  if (variant.has(Kernel::kCutlassProducts)) plans.push_back(variant);
  return plans;
}

Tensor exact_leaf(const Tensor& tensor) {
  return tensor.detach().cpu().to(at::kDouble).requires_grad_();
}

void expect_near_exact(const Tensor& got, const Tensor& exact, double tolerance, const char* what) {
  EXPECT_TRUE(is_close(got.cpu().to(at::kDouble), exact, tolerance)) << what;
}

// The router's weights and the sums of its probabilities.
Tensors defined_routes(const Tensor& logits, const Tensor& picks, bool renormalises) {
  const Tensor probabilities = logits.softmax(1);
  return {renormalises ? logits.gather(1, picks).softmax(1) : probabilities.gather(1, picks),
          probabilities.sum(0)};
}

// Each token's, with the first of equal logits first.
Tensor defined_picks(const Tensor& logits, std::int64_t top_k) {
  const Tensor order = logits.detach() - 1e-12 * at::arange(logits.size(1), at::kDouble);
  return std::get<1>(order.topk(top_k, 1));
}

void check_router(const KernelPlan& plan, const Tensor& values, const Routing& routing) {
  const Tensor logits = values.detach().requires_grad_();
  const Routes routes = route(plan, logits, routing);
  const Tensor exact = exact_leaf(logits);
  const Tensor picks = defined_picks(exact, routing.top_k);
  ASSERT_TRUE(routes.picks.cpu().equal(picks.to(at::kInt)));
  EXPECT_TRUE(
      routes.counts.cpu().equal(picks.flatten().bincount({}, exact.size(1)).to(at::kFloat)));
  EXPECT_FALSE(routes.counts.requires_grad());
  ASSERT_EQ(routes.probabilities.defined(), routing.sums_probabilities);

  const Tensors wanted = defined_routes(exact, picks, routing.renormalises);
  const Tensors got = {routes.weights, routes.probabilities};
  // Each alone, since a job need not use both.
  for (int output = 0; output < (routing.sums_probabilities ? 2 : 1); ++output) {
    expect_near_exact(got[output], wanted[output], rounding_of(at::kFloat), "an output");
    const Tensor d = noise(got[output].sizes(), at::kFloat, 7);
    const Tensor d_logits = torch::autograd::grad(
        {output == 0 ? route(plan, logits, routing).weights : got[1]}, {logits}, {d})[0];
    expect_near_exact(
        d_logits,
        torch::autograd::grad({wanted[output]}, {exact}, {d.cpu()}, /*retain_graph=*/true)[0],
        rounding_of(logits.scalar_type()), "the logits' gradient");
  }
}

TEST(Router, FollowsItsDefinition) {
  struct Sizes {
    std::int64_t tokens, experts, top_k;
  };
  for (const at::ScalarType dtype : test_dtypes()) {
    for (const Sizes& size :
         {Sizes{1, 4, 4}, {37, 5, 2}, {9, 256, 8}, {3, 1030, 33}, {2100, 3, 2}}) {
      SCOPED_TRACE(testing::Message() << dtype << ", " << size.experts << " experts");
      const Tensor logits = noise({size.tokens, size.experts}, dtype, 1).mul(4).round().div(2);
      for (const KernelPlan& plan : {plain_plan(dtype), tuned_plan(dtype)}) {
        check_router(plan, logits,
                     {size.top_k, /*renormalises=*/false, /*sums_probabilities=*/true});
        if (size.tokens < 100) check_router(plan, logits, {size.top_k, /*renormalises=*/true});
      }
    }
  }
}

// An overflow in fp16 has to reach the loss scale, and no pick may point outside the experts.
TEST(Router, LogitsThatAreNotFiniteStillPickDifferentExperts) {
  const Tensor logits = at::tensor({NAN, NAN, NAN, NAN, -INFINITY, -INFINITY, 1.0F, -INFINITY, 0.0F,
                                    2.0F, INFINITY, 1.0F})
                            .view({3, 4});
  for (const KernelPlan& plan : {plain_plan(), tuned_plan()}) {
    const Routes routes = route(plan, logits.to(test_device()), {.top_k = 2});
    EXPECT_TRUE(routes.picks.cpu().flatten().equal(at::tensor({0, 1, 2, 0, 2, 1})));
    EXPECT_TRUE(routes.weights.cpu().isnan().any(1).equal(at::tensor({1, 0, 1}).eq(1)));
  }
}

TEST(SortedPicks, AreInTheOrderOfTheExpertsAndThenOfTheTokens) {
  for (const std::int64_t tokens : {1, 7, 1501}) {
    // The first and the last expert get none.
    const Tensor picks = at::randint(1, 6, {tokens, 3}, generator_for(1), at::kInt);
    std::vector<int> bounds = {0};
    std::vector<int> rows(picks.numel());
    for (int expert = 0, row = 0; expert < 7; ++expert) {
      for (std::size_t pick = 0; pick < rows.size(); ++pick) {
        if (picks.const_data_ptr<int>()[pick] == expert) rows[pick] = row++;
      }
      bounds.push_back(row);
    }
    for (const KernelPlan& plan : {plain_plan(), tuned_plan()}) {
      const SortedPicks sorted = sort_picks(plan, picks.to(test_device()), 7);
      EXPECT_TRUE(sorted.rows.cpu().flatten().equal(at::tensor(rows)));
      EXPECT_TRUE(sorted.bounds.cpu().equal(at::tensor(bounds)));
    }
  }
}

TEST(Mxfp4, ExpandsEveryCodeAndExponent) {
  PackedRows rows{PackedRows::Format::kMxfp4, 255, 32};
  rows.place_alone(test_device(), at::kFloat);
  const Tensor bytes = at::arange(255 * 16).mul(7).remainder(256).view({255, 16});
  rows.values.copy_(bytes.to(at::kByte));
  rows.block_scales.copy_(at::arange(255, at::kByte));
  const Tensor codes = at::stack({bytes % 16, bytes.floor_divide(16)}, 2).flatten(1);
  const Tensor sizes = at::tensor({0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0}).take(codes % 8);
  const Tensor exact =
      at::where(codes < 8, sizes, -sizes) * at::arange(-127, 128, at::kDouble).exp2().unsqueeze(1);
  for (const at::ScalarType dtype : test_dtypes()) {
    for (const KernelPlan& plan : {plain_plan(dtype), tuned_plan(dtype)})
      EXPECT_TRUE(expand(plan, {rows}, dtype).cpu().equal(exact.to(dtype))) << dtype;
  }
}

struct Mixture {
  const char* name;
  std::int64_t tokens = 19;
  std::int64_t experts = 4;
  std::int64_t top_k = 2;
  std::int64_t width = 32;
  std::int64_t inner = 24;
  std::int64_t rank = 0;
  Gate gate = Gate::kSilu;
  bool has_biases = false;
  PackedRows::Format format = PackedRows::Format::kDense;
  // Of these, it trains those that it has: x, the Weights, the biases, A and B.
  std::string_view trains = "xWbAB";
};

// One projection's weights, each beside its copy in fp64.
class TestedProjection {
 public:
  TestedProjection(const Mixture& mixture, std::int64_t outputs, std::int64_t inputs,
                   at::ScalarType dtype, std::uint64_t seed)
      : mixture_(mixture), dtype_(dtype), seed_(seed) {
    const std::int64_t experts = mixture.experts;
    add('W', {experts * outputs, inputs}, 1 / std::sqrt(inputs));
    if (mixture.format != PackedRows::Format::kDense) pack(parts_['W']);
    if (mixture.has_biases) add('b', {1, experts * outputs}, 1);
    if (mixture.rank == 0) return;
    add('A', {experts * mixture.rank, inputs}, 1 / std::sqrt(inputs));
    add('B', {outputs, mixture.rank * experts}, 1 / std::sqrt(mixture.rank));
  }

  StackedProjection stacked() const {
    return {find('W'), &packed_, find('b'), find('A'), find('B'), kScale};
  }

  Tensor defined(std::int64_t expert, const Tensor& row) const {
    const auto own = [&](char name) {
      return parts_.at(name).exact.chunk(mixture_.experts)[expert];
    };
    Tensor y = own('W').mv(row);
    if (find('b')) y = y + parts_.at('b').exact.view({mixture_.experts, -1})[expert];
    if (!find('A')) return y;
    const Tensor up = parts_.at('B').exact.slice(1, expert, std::nullopt, mixture_.experts);
    return y + kScale * up.mv(own('A').mv(row));
  }

  void check_gradients(double tolerance) const {
    for (const auto& [name, part] : parts_) {
      if (part.weight.trained())
        expect_near_exact(part.weight.grad, part.exact.grad() + kGradientBefore, tolerance,
                          std::string(1, name).c_str());
    }
  }

 private:
  static constexpr double kScale = 0.75;
  static constexpr double kGradientBefore = 0.25;

  struct Part {
    Weight weight;
    Tensor exact;
  };

  void add(char name, at::IntArrayRef shape, double deviation) {
    const Tensor value = noise(shape, dtype_, ++seed_) * deviation;
    const bool is_trained = mixture_.trains.find(name) != std::string_view::npos;
    const Tensor grad = is_trained ? value.new_full(shape, kGradientBefore, at::kFloat) : Tensor();
    parts_[name] = {Weight{value, grad}, exact_leaf(value)};
  }

  void pack(Part& part) {
    const Tensor matrix = std::exchange(part.weight, {}).value;
    PackedRows& rows = packed_.emplace_back(mixture_.format, matrix.size(0), matrix.size(1));
    rows.place_alone(test_device(), dtype_);
    if (rows.format == PackedRows::Format::kMxfp4) {
      rows.values.copy_(at::randint(256, rows.values.sizes(), generator_for(++seed_), at::kByte));
      rows.block_scales.copy_(
          at::randint(120, 123, rows.block_scales.sizes(), generator_for(++seed_), at::kByte));
    } else {
      rows.assign(plain_plan(), matrix, dtype_);
    }
    part.exact = exact_leaf(expand(plain_plan(), packed_, dtype_));
  }

  const Weight* find(char name) const {
    return parts_.contains(name) ? &parts_.at(name).weight : nullptr;
  }

  Mixture mixture_;
  at::ScalarType dtype_;
  std::uint64_t seed_;
  std::map<char, Part> parts_;
  PackedMatrix packed_;
};

Tensor defined_gate(const Tensor& row, Gate gate) {
  if (gate == Gate::kClamped) {
    const Tensor cut = row.slice(0, 0, std::nullopt, 2).clamp_max(7);
    return (row.slice(0, 1, std::nullopt, 2).clamp(-7, 7) + 1) * cut * (1.702 * cut).sigmoid();
  }
  const Tensors halves = row.chunk(2);
  return (gate == Gate::kSilu ? at::silu(halves[0]) : at::gelu(halves[0], "tanh")) * halves[1];
}

void check_mixture(const KernelPlan& plan, const Mixture& mixture) {
  const at::ScalarType dtype = dtype_of(plan);
  const TestedProjection gate_up(mixture, 2 * mixture.inner, mixture.width, dtype, 10);
  const TestedProjection down(mixture, mixture.width, mixture.inner, dtype, 20);
  // Both have a stride, as the rows of a norm may.
  const auto strided = [&](std::uint64_t seed) {
    return noise({mixture.tokens, mixture.width + 8}, dtype, seed).narrow(1, 0, mixture.width);
  };
  const Tensor x = strided(1).detach().requires_grad_(mixture.trains.starts_with('x'));
  const Tensor d_out = strided(2);
  // The second expert gets no token.
  const Tensor logits = noise({mixture.tokens, mixture.experts}, at::kFloat, 3);
  logits.select(1, 1).fill_(-9);
  Routes routes = route(plan, logits, {mixture.top_k, /*renormalises=*/true});
  routes.weights = routes.weights.detach().requires_grad_();
  const Tensor out = mix_experts(
      plan, x, routes, {mixture.experts, gate_up.stacked(), down.stacked(), mixture.gate});
  out.backward(d_out);

  const Tensor picks = routes.picks.cpu();
  const Tensor exact_x = exact_leaf(x);
  const Tensor exact_weights = exact_leaf(routes.weights);
  Tensors sums;
  for (std::int64_t token = 0; token < mixture.tokens; ++token) {
    Tensor& sum = sums.emplace_back(at::zeros({mixture.width}, at::kDouble));
    for (std::int64_t pick = 0; pick < mixture.top_k; ++pick) {
      const auto expert = picks[token][pick].item<std::int64_t>();
      const Tensor hidden = defined_gate(gate_up.defined(expert, exact_x[token]), mixture.gate);
      sum = sum + exact_weights[token][pick] * down.defined(expert, hidden);
    }
  }
  const Tensor exact = at::stack(sums);
  exact.backward(d_out.cpu());

  const double tolerance = rounding_of(dtype);
  EXPECT_EQ(out.scalar_type(), dtype);
  expect_near_exact(out, exact, tolerance, "the output");
  expect_near_exact(routes.weights.grad(), exact_weights.grad(), tolerance, "the router's weights");
  if (x.requires_grad()) expect_near_exact(x.grad(), exact_x.grad(), tolerance, "x");
  gate_up.check_gradients(tolerance);
  down.check_gradients(tolerance);
}

class EachMixture : public testing::TestWithParam<Mixture> {};
INSTANTIATE_TEST_SUITE_P(
    , EachMixture,
    testing::Values(
        Mixture{.name = "EveryWeight"}, Mixture{.name = "Frozen", .trains = "x"},
        Mixture{.name = "OnlyTheRouter", .rank = 4, .has_biases = true, .trains = ""},
        Mixture{.name = "OneToken", .tokens = 1, .experts = 16, .top_k = 8, .rank = 8},
        Mixture{.name = "LoraOnTheFirstLayer", .rank = 16, .gate = Gate::kGeluTanh, .trains = "AB"},
        Mixture{.name = "OnlyA", .rank = 3, .trains = "xA"},
        Mixture{.name = "OnlyBAndBiases", .rank = 1, .has_biases = true, .trains = "xbB"},
        Mixture{.name = "ManyRows", .tokens = 230, .rank = 12, .has_biases = true},
        Mixture{.name = "SeveralTurns",
                .tokens = arch::kRowsInExpertsTurn + 3,
                .experts = 3,
                .top_k = 2,
                .rank = 4,
                .has_biases = true},
        Mixture{.name = "Wide", .width = 168, .inner = 136, .rank = 36, .has_biases = true},
        Mixture{.name = "NotInPacks", .width = 20, .inner = 12, .rank = 4, .has_biases = true},
        Mixture{.name = "Nf4", .rank = 4, .format = PackedRows::Format::kNf4, .trains = "xAB"},
        Mixture{.name = "Nested",
                .width = 96,
                .inner = 72,
                .rank = 4,
                .format = PackedRows::Format::kNested,
                .trains = "xAB"},
        Mixture{.name = "GptOss",
                .inner = 32,
                .rank = 4,
                .gate = Gate::kClamped,
                .has_biases = true,
                .format = PackedRows::Format::kMxfp4,
                .trains = "xAB"}),
    [](const auto& test) { return test.param.name; });

TEST_P(EachMixture, FollowsItsDefinition) {
  for (const at::ScalarType dtype : test_dtypes()) {
    for (const KernelPlan& plan : plans_for_experts(dtype)) {
      SCOPED_TRACE(plan.describe());
      check_mixture(plan, GetParam());
    }
  }
}

}  // namespace
}  // namespace hone::ops
