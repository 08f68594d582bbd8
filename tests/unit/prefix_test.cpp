// Sharing prefixes must change nothing but the rounding, whatever tree the rows form.
#include <gmock/gmock.h>

#include <random>

#include "data/examples/step_split.h"
#include "tests/unit/tiny_models.h"

namespace hone::train {
namespace {

// Each row goes on from some part of an earlier one. So there are forks of any depth, equal rows,
// rows that are prefixes of others, and labels before, at and after each fork.
class RandomTree {
 public:
  RandomTree(unsigned seed, int count, int longest_branch) : random_(seed) {
    while (std::ssize(rows_) < count) {
      data::TokenizedRow row;
      if (!rows_.empty() && below(6) > 0) row = rows_[below(rows_.size())];
      row.ids.resize(below(3) == 0 ? row.ids.size() : below(row.ids.size() + 1));
      row.labels.resize(below(2) == 0 ? row.ids.size() : 0);
      for (int more = below(4) == 0 ? 0 : below(longest_branch); more > 0 || row.ids.size() < 2;
           --more)
        row.ids.push_back(1 + below(39));
      while (row.labels.size() < row.ids.size()) {
        const int kind = below(8);
        row.labels.push_back(kind < 3    ? data::kNoLabel
                             : kind == 3 ? below(40)
                                         : row.ids[row.labels.size()]);
      }
      row.labels.back() = row.ids.back();
      rows_.push_back(row);
    }
  }

  std::vector<data::Example> examples() const {
    std::vector<data::Example> views;
    views.reserve(rows_.size());
    for (const data::TokenizedRow& row : rows_)
      views.push_back({0, row.ids, row.labels, views.size()});
    return views;
  }

 private:
  int below(std::size_t bound) { return static_cast<int>(random_() % bound); }

  std::mt19937 random_;
  std::vector<data::TokenizedRow> rows_;
};

arch::Layout shared(const Model& model, arch::Layout layout = kWhole) {
  layout.sharing = arch::Sharing::of(model.network.architecture());
  return layout;
}

// Each sequence has a weight of its own, so that none could stand for another.
struct WeighedLogProbs final : Objective {
  Tensor prepare(Examples step, const arch::Layout& /*layout*/) const override {
    return noise({std::ssize(step)}, at::kFloat, 7);
  }
  Loss loss(Outputs& outputs, const Tensor& weights) const override {
    return {(outputs.log_probs().sums * weights).sum()};
  }
};

TEST(PrefixTree, HasEachDistinctPrefixOnce) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    const RandomTree tree(seed, 12, 9);
    std::set<std::vector<std::int32_t>> prefixes;
    std::int64_t tokens = 0;
    for (const data::Example& row : tree.examples()) {
      tokens += row.size();
      for (auto end = row.ids.end(); end != row.ids.begin(); --end)
        prefixes.emplace(row.ids.begin(), end);
    }
    EXPECT_EQ(tokens - data::count_shared(tree.examples(), {.is_on = true}), prefixes.size());
  }
}

TEST(StepSplit, GivesEachExampleOnePassThatFits) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    const RandomTree tree(seed, 1 + seed % 20, 30);
    const arch::Layout layout{.tokens_per_pass = 20 + seed, .sharing = {true, 1.0 / 8}};
    const data::StepSplit split(tree.examples(), 1 + seed % 3, layout);
    std::vector<int> seen(tree.examples().size());
    for (const Examples pass : split.passes()) {
      for (const data::Example& example : pass) ++seen[example.index];
      const arch::PassSize size = data::size_of_pass(pass, split.layout().sharing);
      EXPECT_TRUE(pass.size() == 1 ||
                  size.tokens + size.shared_tokens / 8 <= layout.tokens_per_pass);
    }
    EXPECT_THAT(seen, testing::Each(1));
  }
}

TEST(SharedPrefixes, GiveTheLossAndTheGradientsOfSeparateRows) {
  std::vector<arch::Architecture> configs = hybrids_and_mixtures(/*dropout=*/0);
  configs.push_back(tiny("llama"));
  configs.push_back(tiny("gemma2", {{"sliding_window", 5}, {"attn_logit_softcapping", 1}}));
  configs.push_back(tiny(
      "gpt2", {{"n_positions", 512}, {"attn_pdrop", 0}, {"embd_pdrop", 0}, {"resid_pdrop", 0}}));
  configs.push_back(tiny("phi3", {{"original_max_position_embeddings", 12},
                                  {"rope_parameters",
                                   {{"rope_type", "longrope"},
                                    {"short_factor", std::vector(8, 1)},
                                    {"long_factor", std::vector(8, 7)}}}}));
  const auto cross_entropy = make_cross_entropy({});
  const WeighedLogProbs weighed;
  // The stand-in device runs a kernel's threads one after another.
  const int rounds = test_device().is_cpu() ? 8 : 2;
  for (unsigned seed = 0; const arch::Architecture& config : configs) {
    for (int round = 0; round < rounds; ++round, ++seed) {
      SCOPED_TRACE(testing::PrintToString(std::pair(config.model_type, seed)));
      const Model model(config, round % 2 == 0 ? std::nullopt : std::optional(lora_in_blocks()),
                        round % 8 < 6 ? tuned_plan() : plain_plan());
      const RandomTree tree(seed, 9, round < 2 ? 12 : 50);
      const Objective& objective =
          (seed + seed / 4) % 2 == 0 ? *cross_entropy : static_cast<const Objective&>(weighed);
      ASSERT_TRUE(data::StepSplit(tree.examples(), 1, shared(model)).layout().sharing.is_on);
      const Tensors wanted = model.step(tree.examples(), kWhole, 1, objective);
      for (const arch::Layout& layout : {kWhole, arch::Layout{30, 7, 2}})
        expect_all_close(model.step(tree.examples(), shared(model, layout), 1, objective), wanted,
                         2e-5);
    }
  }
}

TEST(SharedPrefixes, DoSoInEveryDtype) {
  const RandomTree tree(1, 7, 20);
  for (const at::ScalarType dtype : test_dtypes()) {
    for (const arch::KernelSet variants :
         {arch::KernelSet(), {Kernel::kWideLora, Kernel::kCudnnAttention}}) {
      SCOPED_TRACE(dtype);
      const Model model(tiny("qwen3"), lora_in_blocks(), tuned_plan(dtype, variants));
      expect_all_close(model.step(tree.examples(), shared(model)),
                       model.step(tree.examples(), kWhole), 2 * rounding_of(dtype));
    }
  }
}

TEST(Reference, IsTheBaseOfAnAdapterWhetherItIsKeptOrNot) {
  const RandomTree tree(3, 5, 10);
  for (const arch::Architecture& config : {tiny("llama"), hybrids_and_mixtures(0)[2]}) {
    const Model base(config);
    Reference kept(base.engine, /*is_kept=*/true);
    kept.keep(tree.examples(), kWhole);
    for (const arch::KernelSet variants : {arch::KernelSet(), {Kernel::kWideLora}}) {
      const Model adapted(config, lora(0), tuned_plan(at::kFloat, variants));
      const Tensor wanted = kept.log_probs(tree.examples(), kWhole);
      EXPECT_TRUE(
          is_close(Reference(adapted.engine, false).log_probs(tree.examples(), shared(adapted)),
                   wanted, 1e-5));
      EXPECT_FALSE(is_close(score(adapted.engine, tree.examples(), kWhole), wanted, 1e-3));
    }
  }
}

}  // namespace
}  // namespace hone::train
