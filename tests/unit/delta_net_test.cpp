// Holds each path of the delta net to the recurrence that defines it.
#include "worker/ops/delta_net.h"

#include <torch/csrc/autograd/autograd.h>

#include <random>

#include "tests/unit/tensors.h"

namespace hone::ops {
namespace {

using TokenCounts = std::vector<std::int64_t>;

struct NetSizes {
  std::int64_t key_heads = 2;
  std::int64_t value_heads = 4;
  std::int64_t key_dim = 16;
  std::int64_t value_dim = 16;
  std::int64_t taps = 4;
};

// A layer with seeded weights. Its heads range from a long memory to almost none.
class SeededNet {
 public:
  SeededNet(NetSizes sizes, at::ScalarType dtype)
      : layer_{sizes.key_heads, sizes.value_heads, sizes.key_dim,
               sizes.value_dim, &weights_[0],      &weights_[1],
               &weights_[2],    &weights_[3],      1e-2},
        dtype_(dtype) {
    weights_[0].value = noise({layer_.channels(), sizes.taps}, dtype, 1) / 2;
    weights_[1].value =
        at::linspace(-5, 3.5, sizes.value_heads).view({1, -1}).to(test_device(), dtype);
    weights_[2].value = noise({1, sizes.value_heads}, dtype, 2);
    weights_[3].value = noise({sizes.value_dim}, dtype, 3);
  }
  SeededNet(const SeededNet&) = delete;
  SeededNet& operator=(const SeededNet&) = delete;

  const DeltaNet& layer() const { return layer_; }
  Tensor input(const TokenCounts& lengths) const {
    return noise({c10::sum_integers(lengths),
                  layer_.channels() + layer_.value_heads * (layer_.value_dim + 2)},
                 dtype_, 4);
  }
  Tensor d_out(const TokenCounts& lengths) const {
    return noise({c10::sum_integers(lengths), layer_.value_heads * layer_.value_dim}, dtype_, 5);
  }

  Tensor forward(const KernelPlan& plan, const Tensor& x, const TokenCounts& lengths,
                 RecurrentState* state = nullptr) const {
    const Tensor bounds =
        at::constant_pad_nd(at::tensor(lengths).cumsum(0), {1, 0}).to(test_device(), at::kInt);
    return delta_net(plan, x, layer_, {lengths, lengths, bounds, bounds}, state);
  }

  // The result, the input's gradient, and those of the weights that have a bit in `trained`.
  Tensors both_ways(const KernelPlan& plan, const Tensor& given, const Tensor& d_out,
                    const TokenCounts& lengths, unsigned trained = 0b1111) {
    const Tensor x = given.clone().requires_grad_();
    Tensors gradients;
    for (Weight& weight : weights_) {
      weight.grad = trained % 2 == 1
                        ? gradients.emplace_back(at::zeros_like(weight.value, at::kFloat))
                        : Tensor();
      trained /= 2;
    }
    const Tensor out = forward(plan, x, lengths);
    out.backward(d_out);
    gradients.insert(gradients.begin(), {out.detach(), x.grad()});
    return gradients;
  }

  // The same of all weights, token by token in fp64 on the host.
  Tensors by_recurrence(const TokenCounts& lengths) const {
    const auto exact = [](const Tensor& x) { return x.cpu().to(at::kDouble); };
    Tensors leaves = {exact(input(lengths)).requires_grad_()};
    for (const Weight& weight : weights_) leaves.push_back(exact(weight.value).requires_grad_());
    Tensors rows;
    for (const Tensor& sequence : leaves[0].split_with_sizes(lengths))
      recur(sequence, leaves, rows);
    const Tensor out = at::stack(rows);
    Tensors results = torch::autograd::grad({out}, leaves, {exact(d_out(lengths))});
    results.insert(results.begin(), out.detach());
    for (std::size_t i = 0; i < results.size(); ++i)
      results[i] = results[i].to(i < 2 ? dtype_ : at::kFloat);
    return results;
  }

 private:
  void recur(const Tensor& sequence, const Tensors& leaves, Tensors& rows) const {
    const std::int64_t heads = layer_.value_heads;
    const std::int64_t keys = layer_.key_heads * layer_.key_dim;
    const std::int64_t values = heads * layer_.value_dim;
    const auto unit = [&](const Tensor& x) {
      const Tensor own = x.view({layer_.key_heads, -1, 1});
      return (own / (own.square().sum(1, true) + 1e-6).sqrt())
          .repeat_interleave(heads / layer_.key_heads, 0);
    };
    Tensor window = at::zeros_like(leaves[1]);
    Tensor memory = sequence.new_zeros({heads, layer_.key_dim, layer_.value_dim});
    for (const Tensor& token : sequence.unbind()) {
      const Tensors parts = token.split_with_sizes({layer_.channels(), values, heads, heads});
      window = at::cat({window.slice(1, 1), parts[0].unsqueeze(1)}, 1);
      const Tensors qkv =
          at::silu((window * leaves[1]).sum(1)).split_with_sizes({keys, keys, values});
      const Tensor k = unit(qkv[1]);
      const Tensor rate = leaves[2].exp() * (parts[3] + leaves[3]).exp().log1p();
      memory = memory * (-rate).exp().view({heads, 1, 1});
      const Tensor error = qkv[2].view({heads, 1, -1}) - (memory * k).sum(1, true);
      memory = memory + k * error * parts[2].sigmoid().view({heads, 1, 1});
      const Tensor read = (memory * unit(qkv[0])).sum(1) / std::sqrt(layer_.key_dim);
      const Tensor normed = read / (read.square().mean(1, true) + layer_.epsilon).sqrt();
      rows.push_back((normed * leaves[4]).flatten() * at::silu(parts[1]));
    }
  }

  std::array<Weight, 4> weights_;
  DeltaNet layer_;
  at::ScalarType dtype_;
};

// The parameter says whether the path is the tuned one.
class DeltaNetPath : public testing::TestWithParam<bool> {
 protected:
  static KernelPlan plan(at::ScalarType dtype = at::kFloat) {
    return GetParam() ? tuned_plan(dtype) : plain_plan(dtype);
  }
};
INSTANTIATE_TEST_SUITE_P(, DeltaNetPath, testing::Bool(),
                         [](const auto& test) { return test.param ? "tuned" : "plain"; });

TEST_P(DeltaNetPath, FollowsTheRecurrence) {
  const std::vector<std::pair<NetSizes, TokenCounts>> cases = {
      {{}, {1, 131, 2, 64}},     {{1, 3, 16, 16}, {70, 3}}, {{1, 3, 32, 16, 2}, {35}},
      {{2, 2, 16, 48, 1}, {33}}, {{1, 4, 128, 128}, {67}},  {{1, 2, 6, 10, 5}, {2, 9}}};
  for (const auto& [sizes, lengths] : cases) {
    for (const at::ScalarType dtype : test_dtypes()) {
      SCOPED_TRACE(testing::Message()
                   << dtype << ", keys of " << sizes.key_dim << ", values of " << sizes.value_dim);
      SeededNet net(sizes, dtype);
      expect_all_close(net.both_ways(plan(dtype), net.input(lengths), net.d_out(lengths), lengths),
                       net.by_recurrence(lengths), rounding_of(dtype));
    }
  }
}

TEST_P(DeltaNetPath, GivesEachSequenceWhatItGetsAlone) {
  constexpr std::array kLengths = {1, 2, 3, 4, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129};
  std::mt19937 draw(1);  // NOLINT(bugprone-random-generator-seed)
  SeededNet net({}, at::kFloat);
  for (int round = 0; round < 5; ++round) {
    TokenCounts lengths = {1, 0, 0, 0};
    for (std::int64_t& length : std::span(lengths).subspan(1))
      length = kLengths[draw() % kLengths.size()];
    std::ranges::shuffle(lengths, draw);
    SCOPED_TRACE(testing::PrintToString(lengths));
    const Tensors inputs = net.input(lengths).split_with_sizes(lengths);
    const Tensors d_outs = net.d_out(lengths).split_with_sizes(lengths);
    Tensors alone = net.both_ways(plan(), inputs[0], d_outs[0], {lengths[0]});
    for (std::size_t sequence = 1; sequence < lengths.size(); ++sequence) {
      const Tensors own =
          net.both_ways(plan(), inputs[sequence], d_outs[sequence], {lengths[sequence]});
      for (std::size_t i = 0; i < own.size(); ++i)
        alone[i] = i < 2 ? at::cat({alone[i], own[i]}) : alone[i] + own[i];
    }
    expect_all_close(net.both_ways(plan(), at::cat(inputs), at::cat(d_outs), lengths), alone,
                     rounding_of(at::kFloat));
  }
}

TEST_P(DeltaNetPath, GoesOnFromAState) {
  const at::NoGradGuard no_gradients;
  const std::vector<TokenCounts> passes = {{2, 70, 1}, {1, 1, 1}, {66, 2, 5}, {1, 1, 1}};
  const TokenCounts lengths = {70, 74, 8};
  for (const at::ScalarType dtype : test_dtypes()) {
    SCOPED_TRACE(dtype);
    const SeededNet net({2, 4, 16, 32}, dtype);
    RecurrentState at_once;
    const Tensors wanted =
        net.forward(plan(dtype), net.input(lengths), lengths, &at_once).split_with_sizes(lengths);
    const Tensors inputs = net.input(lengths).split_with_sizes(lengths);
    RecurrentState state;
    TokenCounts done(lengths.size());
    for (const TokenCounts& pass : passes) {
      Tensors next;
      Tensors next_wanted;
      for (std::size_t i = 0; i < pass.size(); ++i) {
        next.push_back(inputs[i].narrow(0, done[i], pass[i]));
        next_wanted.push_back(wanted[i].narrow(0, done[i], pass[i]));
        done[i] += pass[i];
      }
      EXPECT_TRUE(is_close(net.forward(plan(dtype), at::cat(next), pass, &state),
                           at::cat(next_wanted), rounding_of(dtype)));
    }
    EXPECT_TRUE(is_close(state.inputs, at_once.inputs, 0));
    EXPECT_TRUE(is_close(state.memory, at_once.memory, rounding_of(dtype)));
  }
}

TEST_P(DeltaNetPath, KeepsAnOverflowWithinItsSequence) {
  const TokenCounts lengths = {40, 5, 35};
  SeededNet net({}, at::kFloat);
  const Tensor x = net.input(lengths);
  const Tensors wanted = net.both_ways(plan(), x, net.d_out(lengths), lengths, 0);
  x.slice(0, 0, 40).fill_(INFINITY);
  x.slice(0, 45).fill_(NAN);
  const Tensors got = net.both_ways(plan(), x, net.d_out(lengths), lengths, 0);
  for (std::size_t i = 0; i < got.size(); ++i)
    EXPECT_TRUE(is_close(got[i].slice(0, 40, 45), wanted[i].slice(0, 40, 45), 0));
}

TEST_P(DeltaNetPath, TakesRowsWithAMargin) {
  const TokenCounts lengths = {5, 18};
  SeededNet net({}, at::kFloat);
  KernelPlan with_margin = plan();
  with_margin.margin = arch::kMarginStep;
  const Tensor x = net.input(lengths);
  const Tensor spaced =
      at::constant_pad_nd(x, {0, arch::kMarginStep}, NAN).slice(1, 0, x.size(1)).requires_grad_();
  const Tensor out = net.forward(with_margin, spaced, lengths);
  out.backward(net.d_out(lengths));
  expect_all_close({out, spaced.grad()}, net.both_ways(plan(), x, net.d_out(lengths), lengths, 0),
                   0);
}

TEST_P(DeltaNetPath, TrainsAnyOfItsWeights) {
  const TokenCounts lengths = {5, 18};
  SeededNet net({}, at::kFloat);
  const Tensor x = net.input(lengths);
  const Tensors all = net.both_ways(plan(), x, net.d_out(lengths), lengths);
  expect_all_close(net.both_ways(plan(), x, net.d_out(lengths), lengths, 0), {all[0], all[1]}, 0);
  for (unsigned weight = 0; weight < 4; ++weight) {
    expect_all_close(net.both_ways(plan(), x, net.d_out(lengths), lengths, 1U << weight),
                     {all[0], all[1], all[2 + weight]}, 0);
  }
  // The last of them is still trained, now under an input that needs no gradient.
  net.layer().norm->grad.zero_();
  net.forward(plan(), x, lengths).backward(net.d_out(lengths));
  EXPECT_TRUE(is_close(net.layer().norm->grad, all.back(), 0));
}

TEST(DeltaNetKernels, LeaveTheMaximaOfWhatTheyWrite) {
  if (!test_abilities().usable.has(Kernel::kFp8)) GTEST_SKIP() << "the device lacks FP8";
  KernelPlan plan = tuned_plan(at::kBFloat16);
  plan.kernels.set(Kernel::kFp8);
  const TokenCounts lengths = {3, 66};
  const SeededNet net({2, 8}, at::kBFloat16);
  const Tensor x = net.input(lengths).requires_grad_();
  const Tensor out = net.forward(plan, x, lengths);
  for (const Tensor& matrix : {out, torch::autograd::grad({out}, {x}, {net.d_out(lengths)})[0]}) {
    ASSERT_NE(maxima_of(matrix), nullptr);
    const Tensor maxima = matrix.detach()
                              .as_strided({2 * kernels::kMaxima}, {1}, matrix.numel())
                              .cpu()
                              .view(at::kFloat);
    EXPECT_EQ(maxima.max().item<float>(), matrix.abs().max().item<float>());
  }
}

}  // namespace
}  // namespace hone::ops
