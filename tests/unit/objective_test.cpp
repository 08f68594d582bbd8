// A step's mathematics must not depend on its layout.
#include <gmock/gmock.h>

#include "data/examples/step_split.h"
#include "tests/unit/tiny_models.h"

namespace hone::train {
namespace {

using data::kNoLabel;

std::vector<data::Example> views(std::initializer_list<int> rows) {
  // With 1, 9 and 3 labels; and then three pairs.
  static const std::vector<data::TokenizedRow> kRows = {
      {{5, 6, 7}, {kNoLabel, kNoLabel, 7}},
      {{1, 2, 3, 4, 5, 6, 7, 8, 9, 10}, {1, 2, 3, 4, 5, 6, 7, 8, 9, 10}},
      {{30, 31, 32, 33, 34}, {kNoLabel, 31, kNoLabel, 33, 34}},
      {{5, 6, 0, 7}, {kNoLabel, kNoLabel, data::kTargetStart, 7}},
      {{1, 2, 3, 4, 5, 0, 7, 8, 9, 10},
       {kNoLabel, kNoLabel, kNoLabel, kNoLabel, kNoLabel, data::kTargetStart, 7, 8, 9, 10}},
      {{30, 31, 32, 33, 0, 34, 35, 36, 37},
       {kNoLabel, kNoLabel, kNoLabel, kNoLabel, data::kTargetStart, 34, kNoLabel, 36, 37}}};
  std::vector<data::Example> examples;
  for (const int row : rows) examples.push_back({row + 1, kRows[row].ids, kRows[row].labels});
  return examples;
}

std::vector<data::Example> rows_for(const Model& model) {
  return model.network.architecture().seq2seq ? views({3, 4, 5}) : views({0, 1, 2});
}

TEST(Objective, WeighsTokensAndNotPasses) {
  const Model model(tiny("llama"));
  const auto evaluate = [&](Examples examples, std::int64_t tokens_per_pass) {
    return evaluate_loss(model.engine, *make_cross_entropy({}), examples, {tokens_per_pass, 1000})
        .total;
  };
  const Tensor wanted = (evaluate(views({0}), 100) + 9 * evaluate(views({1}), 100)) / 10;
  for (const std::int64_t tokens_per_pass : {1, 100}) {
    EXPECT_TRUE(is_close(evaluate(views({0, 1}), tokens_per_pass), wanted, 1e-6));
    EXPECT_TRUE(is_close(model.step(views({0, 1}), {tokens_per_pass, 1000})[0], wanted, 1e-6));
  }
}

TEST(Objective, ExamplesInOneRowDoNotSeeEachOther) {
  for (const arch::Architecture& config :
       {tiny("llama"), tiny("gpt2"), hybrids_and_mixtures().front()}) {
    const Model model(config);
    const Tensor alone = model.logits(views({2}));
    const Tensor after_long = model.logits(views({1, 2}));
    EXPECT_EQ(after_long.size(0), 9 + 3) << "a label crossed the boundary";
    EXPECT_TRUE(is_close(after_long.slice(0, 9), alone, 1e-5));
    EXPECT_TRUE(is_close(model.logits(views({0, 2})).slice(0, 1), alone, 1e-5));
  }
}

TEST(Objective, PassesChunksAndRecomputationChangeNothingEvenWithDropout) {
  const auto llama = tiny("llama", {{"attention_dropout", 0.2}});
  const auto bart = tiny("bart", {{"attention_dropout", 0.2}, {"activation_dropout", 0.2}});
  const std::array models = {Model(tiny("gpt2")), Model(llama),      Model(llama, lora(0.2)),
                             Model(bart),         Model(tiny("t5")), Model(tiny("t5"), lora(0.2))};
  for (const Model& model : models) {
    SCOPED_TRACE(model.network.architecture().model_type);
    const Tensors wanted = model.step(rows_for(model), kWhole);
    for (const arch::Layout& layout : std::vector<arch::Layout>{
             {11, 4}, {1000, 1000, 1}, {1000, 1000, 3}, {1000, 1000, 9, true}})
      expect_all_close(model.step(rows_for(model), layout), wanted, 1e-5);
    EXPECT_FALSE(is_close(model.step(rows_for(model), kWhole, 2)[1], wanted[1], 1e-2))
        << "nothing was dropped";
  }
}

TEST(Objective, NorDoTheyChangeTheBalancingLossOrWhatBlocksShare) {
  for (const arch::Architecture& config : hybrids_and_mixtures()) {
    for (const auto& adapter : {std::optional<arch::LoraConfig>(), std::optional(lora(0))}) {
      SCOPED_TRACE(config.model_type + (adapter ? " with LoRA" : ""));
      const Model model(config, adapter);
      const Tensors wanted = model.step(rows_for(model), kWhole);
      for (const arch::Layout& layout : std::vector<arch::Layout>{{1, 4, 3}, {1000, 1000, 9, true}})
        expect_all_close(model.step(rows_for(model), layout), wanted, 1e-5);
    }
  }
}

TEST(Objective, TheTunedPathFollowsTheTwinsThroughWholeModels) {
  // The last three have heads that are not whole packs.
  const Json odd = {{"vocab_size", 43}, {"feed_forward_proj", "gated-gelu"}};
  for (const arch::Architecture& config :
       {tiny("qwen2"), tiny("qwen3"), tiny("gpt2"), tiny("t5"), tiny("mbart"), tiny("gpt2", odd),
        tiny("t5", odd), tiny("bart", odd)}) {
    for (const at::ScalarType dtype : test_dtypes()) {
      SCOPED_TRACE(
          testing::PrintToString(std::tuple(config.model_type, config.vocab_size(), dtype)));
      for (const auto& adapter : {std::optional<arch::LoraConfig>(), std::optional(lora(0))}) {
        const auto step = [&](const KernelPlan& plan) {
          const Model model(config, adapter, plan);
          return model.step(Examples(rows_for(model)).last(2), kWhole);
        };
        // The twins are in fp32, since in half precision they round more often than the kernels do.
        expect_all_close(step(tuned_plan(dtype)), step(plain_plan()), 2 * rounding_of(dtype));
      }
    }
  }
}

TEST(Objective, WideLoraChangesOnlyRounding) {
  arch::LoraConfig some = lora(0);
  some.targets = {"q_proj", "v_proj", "up_proj"};
  const std::vector<std::pair<const char*, arch::LoraConfig>> cases = {{"qwen2", lora(0)},
                                                                       {"qwen3", lora(0)},
                                                                       {"gpt2", lora(0)},
                                                                       {"llama", some},
                                                                       {"bart", lora(0)}};
  for (const auto& [type, adapter] : cases) {
    for (const at::ScalarType dtype : test_dtypes()) {
      SCOPED_TRACE(testing::PrintToString(std::pair(type, dtype)));
      const Model usual(tiny(type), adapter, tuned_plan(dtype));
      const Tensors wanted = usual.step(rows_for(usual), kWhole);
      const Model wide(tiny(type), adapter, tuned_plan(dtype, {Kernel::kWideLora}));
      ASSERT_EQ(wide.network.plan().margin, 64);
      for (const int recomputed : {0, 2}) {
        expect_all_close(wide.step(rows_for(wide), {1000, 1000, recomputed}), wanted,
                         2 * rounding_of(dtype));
      }
    }
  }
  EXPECT_EQ(Model(tiny("llama"), lora(0.1), tuned_plan(at::kFloat, {Kernel::kWideLora}))
                .network.plan()
                .margin,
            0);
}

TEST(Objective, APassMayHaveNoLabel) {
  static const data::TokenizedRow kUnlabelled = {{5, 6, 7}, {kNoLabel, kNoLabel, kNoLabel}};
  const std::vector<data::Example> examples = {{1, kUnlabelled.ids, kUnlabelled.labels},
                                               views({0}).front()};
  const Model model(tiny("llama"));
  expect_all_close(model.step(examples, {3, 1000}), model.step(views({0}), kWhole), 1e-6);
}

TEST(Objective, TiedEmbeddingsGetTheGradientsOfBothUses) {
  const Model tied(tiny("llama", {{"tie_word_embeddings", true}}));
  const Model apart(tiny("llama"));
  const ops::Weight& table = apart.network.parameters().all().front().weight;
  const ops::Weight& head = apart.network.head().weight->weight;
  head.value.copy_(table.value);
  const Tensor one = at::ones({}, at::TensorOptions(test_device()).dtype(at::kDouble));
  for (const Model* model : {&tied, &apart}) {
    forward_backward(model->engine, *make_cross_entropy({}), views({1}), kWhole, one, 1);
  }
  EXPECT_TRUE(is_close(tied.network.head().weight->weight.grad, table.grad + head.grad, 1e-5));
}

TEST(Objective, PassesAreFewAndEven) {
  const auto examples = views({2, 2, 2, 2, 2, 2, 1});
  std::vector<std::size_t> sizes;
  for (const Examples pass : data::split_into_passes(examples, 35)) sizes.push_back(pass.size());
  EXPECT_THAT(sizes, testing::ElementsAre(4, 3));
  EXPECT_EQ(data::split_into_passes(examples, 1).size(), examples.size());
}

// Cross-entropy again, by the general way. With `half_fused`, the fused path gives as much again.
struct FromLogProbs final : Objective {
  bool half_fused = false;

  double divisor(Examples step) const override {
    return make_cross_entropy({})->divisor(step) * (half_fused ? 2 : 1);
  }
  Loss loss(Outputs& outputs, const Tensor& /*given*/) const override {
    const Tensor sum = -outputs.log_probs().sums.sum();
    return {half_fused ? sum + outputs.cross_entropy(0) : sum};
  }
};

TEST(Objective, ALossOfLogProbabilitiesHasTheFusedPathsGradients) {
  const std::array models = {Model(tiny("gpt2")), Model(tiny("llama"), lora(0.2)),
                             Model(tiny("t5")), Model(tiny("gemma2"), lora_in_blocks())};
  FromLogProbs objective;
  for (const Model& model : models) {
    const Tensors wanted = model.step(rows_for(model), kWhole);
    for (const bool half_fused : {false, true}) {
      objective.half_fused = half_fused;
      for (const arch::Layout& layout : {kWhole, arch::Layout{11, 4, 1}})
        expect_all_close(model.step(rows_for(model), layout, 1, objective), wanted, 1e-5);
    }
  }
}

TEST(SplitByRank, GivesTheRanksLikeNumbersOfTokens) {
  const std::vector<std::int32_t> ids(9);
  std::vector<data::Example> examples;
  for (const std::size_t size : {2, 9, 3, 4, 5, 4})
    examples.push_back({.ids = std::span(ids).first(size)});
  std::vector<std::int64_t> tokens;
  for (const data::RankShare& share : data::split_by_rank(examples, 3)) {
    std::int64_t& sum = tokens.emplace_back();
    for (const data::Example& example : share) sum += example.size();
  }
  EXPECT_THAT(tokens, testing::ElementsAre(9, 10, 8));
}

}  // namespace
}  // namespace hone::train
