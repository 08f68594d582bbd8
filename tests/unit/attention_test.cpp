#include "worker/ops/attention.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "tests/unit/tensors.h"
#include "worker/ops/paged_attention.h"

namespace hone::ops {
namespace {

constexpr std::int64_t kHeads = 6;
constexpr std::int64_t kKvHeads = 2;
constexpr std::int64_t kHeadDim = 40;

Sequences sequences_of(const std::vector<std::int64_t>& lengths) {
  const Tensor bounds = at::constant_pad_nd(at::tensor(lengths).cumsum(0), {1, 0});
  return {lengths, lengths, bounds.to(test_device(), at::kInt), bounds.to(test_device(), at::kInt)};
}

Qkv heads_for(std::int64_t tokens, at::ScalarType dtype, std::int64_t head_dim = kHeadDim) {
  return {noise({tokens, kHeads, head_dim}, dtype, 1).requires_grad_(),
          noise({tokens, kKvHeads, head_dim}, dtype, 2).requires_grad_(),
          noise({tokens, kKvHeads, head_dim}, dtype, 3).requires_grad_()};
}

// The tuned plan, the plain one, and on a GPU one that leaves everything to the tiled kernel.
std::vector<KernelPlan> attention_plans(at::ScalarType dtype, arch::KernelSet variants = {}) {
  std::vector plans = {tuned_plan(dtype, variants), plain_plan(dtype)};
  if (plans.front().has(Kernel::kTiledAttention) && variants.empty())
    plans.emplace_back(plain_plan(dtype)).kernels = {Kernel::kTiledAttention};
  return plans;
}

// From Ampere on, a card's fused fp32 attention makes each product of three in TF32.
double attention_rounding(at::ScalarType dtype) {
  const bool is_on_a_card = !test_device().is_cpu() && kernels::describe_driver() != "stand-in";
  return dtype == at::kFloat && is_on_a_card ? 2e-5 : rounding_of(dtype);
}

// The definition, with one mask over the whole row.
Tensor by_the_book(const Qkv& qkv, const std::vector<std::int64_t>& lengths,
                   const AttentionOptions& options) {
  const Tensor sequence = at::repeat_interleave(at::tensor(lengths)).to(test_device());
  const Tensor place = at::arange(sequence.size(0), test_device());
  const Tensor distance = place.unsqueeze(1) - place;
  const Tensor hidden = sequence.unsqueeze(1).ne(sequence) |
                        distance.lt(options.causal ? 0 : INT32_MIN) |
                        distance.abs().ge(options.window > 0 ? options.window : INT32_MAX);
  const auto wide = [](const Tensor& x) {
    return x.to(at::kDouble).repeat_interleave(kHeads / x.size(1), 1);
  };
  Tensor scores = at::einsum("qhd,khd->hqk", {wide(qkv.q), wide(qkv.k)}) * options.scale;
  if (options.soft_cap > 0) scores = options.soft_cap * (scores / options.soft_cap).tanh();
  const Tensor terms = scores.masked_fill(hidden, -INFINITY).exp();
  Tensor mass = terms.sum(-1, true);
  if (options.sinks) mass = mass + tracked(*options.sinks).to(at::kDouble).exp().view({-1, 1, 1});
  const Tensor weights = terms / mass;
  return at::einsum("hqk,khd->qhd", {weights, wide(qkv.v)}).flatten(1).to(qkv.q.scalar_type());
}

void expect_by_the_book(const std::vector<std::int64_t>& lengths, arch::KernelSet variants = {}) {
  const Sequences sequences = sequences_of(lengths);
  for (const at::ScalarType dtype : test_dtypes()) {
    for (const std::int64_t window : {-5, -1, 0, 1, 5, 500}) {
      SCOPED_TRACE(testing::PrintToString(std::pair(dtype, window)));
      const AttentionOptions options{
          .scale = 0.2, .window = window == -1 ? 0 : std::abs(window), .causal = window >= 0};
      const auto results_of = [&](const std::function<Tensor(const Qkv&)>& attend) {
        const Qkv qkv = heads_for(std::reduce(lengths.begin(), lengths.end()), dtype);
        const Tensor out = attend(qkv);
        backward_from({out});
        return Tensors{out, at::cat({qkv.q.grad(), qkv.k.grad(), qkv.v.grad()}, 1)};
      };
      const Tensors wanted =
          results_of([&](const Qkv& qkv) { return by_the_book(qkv, lengths, options); });
      for (const KernelPlan& plan : attention_plans(dtype, variants)) {
        expect_all_close(results_of([&](const Qkv& qkv) {
                           return attention(plan, qkv, sequences, options, {});
                         }),
                         wanted, attention_rounding(dtype));
      }
    }
  }
}

// A GPU's tuned plan takes flash attention in half precision. In fp32 it takes the efficient one,
// or under a window the tiled one.
TEST(Attention, FollowsItsDefinitionOnRaggedSequences) { expect_by_the_book({1, 131, 2, 17}); }

TEST(Attention, FollowsItsDefinitionWhenItPads) {
  expect_by_the_book({1, 131, 16, 120, 2, 17, 17});
}

// The queries are the last `query_lengths` tokens of each sequence. The sinks are trained.
void expect_all_gradients(const std::vector<std::int64_t>& query_lengths,
                          const std::vector<std::int64_t>& key_lengths, std::int64_t head_dim,
                          AttentionOptions options, bool has_sinks) {
  Sequences sequences = sequences_of(key_lengths);
  sequences.query_lengths = query_lengths;
  sequences.query_bounds = sequences_of(query_lengths).query_bounds;
  Tensors ranges;
  std::int64_t tokens = 0;
  for (std::size_t i = 0; i < key_lengths.size(); ++i) {
    tokens += key_lengths[i];
    ranges.push_back(at::arange(tokens - query_lengths[i], tokens));
  }
  const Tensor rows = at::cat(ranges).to(test_device());
  for (const at::ScalarType dtype : test_dtypes()) {
    SCOPED_TRACE(
        testing::PrintToString(std::tuple(dtype, options.window, options.soft_cap, has_sinks)));
    const auto results_of = [&](const std::function<Tensor(const Qkv&)>& attend) {
      const Qkv qkv = heads_for(tokens, dtype, head_dim);
      const Weight sinks{noise({1, kHeads}, dtype, 4), noise({1, kHeads}, at::kFloat, 5)};
      options.sinks = has_sinks ? &sinks : nullptr;
      const Tensor out = attend(qkv);
      backward_from({out});
      return Tensors{out, qkv.q.grad(), qkv.k.grad(), qkv.v.grad(), sinks.grad};
    };
    const Tensors wanted = results_of([&](const Qkv& qkv) {
      return by_the_book(qkv, key_lengths, options).index_select(0, rows);
    });
    for (const KernelPlan& plan : attention_plans(dtype)) {
      expect_all_close(results_of([&](const Qkv& qkv) {
                         return attention(plan, {qkv.q.index_select(0, rows), qkv.k, qkv.v},
                                          sequences, options, {});
                       }),
                       wanted, attention_rounding(dtype));
    }
  }
}

TEST(Attention, CapsScoresAndHasSinks) {
  const std::vector<std::int64_t> lengths = {1, 75, 2, 17};
  for (const auto& [cap, has_sinks] : {std::pair(50.0, false), {0, true}, {1.5, true}})
    expect_all_gradients(lengths, lengths, kHeadDim, {.scale = 0.2, .window = 40, .soft_cap = cap},
                         has_sinks);
}

TEST(Attention, TakesMoreKeysThanQueries) {
  for (const std::int64_t window : {0, 9})
    expect_all_gradients({3, 66, 5}, {140, 71, 5}, 8, {.scale = 0.4, .window = window}, false);
  expect_all_gradients({3, 66, 5}, {140, 71, 5}, 8, {.scale = 0.4, .causal = false}, true);
}

TEST(Attention, TakesHeadsOf512) {
  for (const std::int64_t window : {0, 4})
    expect_all_gradients({13, 2}, {13, 2}, 512, {.scale = 0.04, .window = window}, false);
}

TEST(Attention, TakesMemoryInProportionToTheLength) {
  if (!tuned_plan().has(Kernel::kTiledAttention)) GTEST_SKIP() << "it needs a GPU's kernels";
  const Weight sinks{noise({1, 1}, at::kHalf, 4), noise({1, 1}, at::kFloat, 5)};
  const auto peak_bytes = [&](std::int64_t length, std::int64_t head_dim,
                              const AttentionOptions& options) {
    const auto allocated = [] {
      return at::accelerator::getDeviceStats(test_device().index()).allocated_bytes[0];
    };
    const Tensor x = noise({length, 1, head_dim}, at::kHalf, 1).requires_grad_();
    const Sequences sequences = sequences_of({length});
    at::accelerator::resetPeakStats(test_device().index());
    const std::int64_t before = allocated().current;
    attention(tuned_plan(at::kHalf), {x, x, x}, sequences, options, {})
        .backward(x.detach().flatten(1));
    return allocated().peak - before;
  };
  for (const auto& [head_dim, options] : {std::pair<int, AttentionOptions>(512, {}),
                                          {512, {.window = 2}},
                                          {64, {.window = 2, .soft_cap = 50}},
                                          {64, {.sinks = &sinks}}}) {
    const std::int64_t shorter = peak_bytes(128, head_dim, options);
    EXPECT_GT(shorter, 0);
    EXPECT_LE(peak_bytes(256, head_dim, options), 2 * shorter) << head_dim;
  }
}

TEST(Attention, SeesAllOfASourceAndNoOther) {
  for (const at::ScalarType dtype : test_dtypes()) {
    const Qkv all = heads_for(21, dtype);
    const AttentionOptions options{.scale = 0.2, .causal = false};
    const Tensor rows = at::tensor({0L, 4L, 5L, 20L}).to(test_device());
    Sequences sequences = sequences_of({11, 10});
    sequences.query_lengths = {3, 1};
    sequences.query_bounds = sequences_of({3, 1}).query_bounds;
    EXPECT_TRUE(is_close(attention(tuned_plan(dtype), {all.q.index_select(0, rows), all.k, all.v},
                                   sequences, options, {}),
                         by_the_book(all, {11, 10}, options).index_select(0, rows),
                         attention_rounding(dtype)));
  }
}

// Those of equal lengths and no window are cuDNN's.
TEST(Attention, FollowsItsDefinitionUnderCudnn) {
  if (!test_abilities().usable.has(Kernel::kCudnnAttention)) GTEST_SKIP() << "the device lacks it";
  expect_by_the_book({64, 64, 64}, {Kernel::kCudnnAttention});
  expect_by_the_book({64, 128}, {Kernel::kCudnnAttention});
}

TEST(Attention, TakesQueriesAsTheLastOfTheCachedKeys) {
  const Qkv all = heads_for(30, at::kFloat);
  // The first sequence has the pages 2 and 0, and the second page 1.
  const Tensor in_cache =
      at::cat({at::arange(32, 48), at::arange(3), at::arange(16, 27)}).to(test_device());
  const auto cache_of = [&](const Tensor& x) {
    return x.new_zeros({48, x.size(1), x.size(2)}).index_copy(0, in_cache, x.detach());
  };
  const Tensor rows = at::tensor({18L, 27L, 28L, 29L}).to(test_device());
  PagedSequences sequences;
  sequences.add(1, 19, std::array{2, 0});
  sequences.add(3, 11, std::array{1});
  for (const std::int64_t window : {0, 4}) {
    const AttentionOptions options{.scale = 0.2, .window = window};
    for (const KernelPlan& plan : {tuned_plan(), plain_plan()}) {
      EXPECT_TRUE(is_close(
          paged_attention(plan,
                          {all.q.detach().index_select(0, rows), cache_of(all.k), cache_of(all.v)},
                          sequences, options),
          by_the_book(all, {19, 11}, options).index_select(0, rows),
          attention_rounding(at::kFloat)));
    }
  }
}

TEST(Attention, WithDropoutIsUnbiased) {
  constexpr int kDraws = 400;
  const Qkv qkv = heads_for(9, at::kFloat);
  const Weight sinks{noise({1, kHeads}, at::kFloat, 4)};
  const AttentionOptions options{
      .scale = 0.2, .dropout = Dropout::at("attention", 0.2), .soft_cap = 1.5, .sinks = &sinks};
  const Tensor exact = by_the_book(qkv, {9}, options);
  Tensors draws;
  for (int draw = 0; draw < kDraws; ++draw) {
    const Tensor keys =
        at::randint(INT32_MAX, {9}, generator_for(draw), at::kInt).to(test_device());
    draws.push_back(attention(tuned_plan(), qkv, sequences_of({9}), options, keys).detach());
  }
  EXPECT_FALSE(is_close(draws.front(), exact, 0.1));
  EXPECT_TRUE(is_close(at::stack(draws).mean(0), exact, 0.04));
}

}  // namespace
}  // namespace hone::ops
