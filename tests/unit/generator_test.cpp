// What shares a generator with a request, and how little room there is, must not change its answer.
#include <gmock/gmock.h>

#include <random>

#include "tests/unit/tiny_models.h"
#include "worker/adapters/guest_adapter.h"
#include "worker/generate/answers.h"
#include "worker/ops/sampling.h"
#include "worker/parallel/tensor_writer.h"

namespace hone::train {
namespace {

using Tokens = std::vector<std::int32_t>;

constexpr arch::GenerationLimits kRoomy{1000, 100, 100'000};

data::Decoding decoding_of(std::int64_t most_tokens, double temperature) {
  data::Decoding decoding{.max_new_tokens = most_tokens, .max_length = 500, .end_tokens = {2, 3}};
  decoding.sampling.set_temperature(temperature);
  return decoding;
}

// Each goes on from some part of an earlier one.
std::vector<Tokens> branching_prompts(unsigned seed, std::size_t count) {
  std::mt19937 random(seed);
  std::vector<Tokens> prompts;
  while (prompts.size() < count) {
    Tokens prompt = prompts.empty() ? Tokens() : prompts[random() % prompts.size()];
    if (random() % 3 > 0) prompt.resize(random() % (prompt.size() + 1));
    for (std::size_t more = prompts.empty() ? 40 : random() % 3 * 9; more > 0 || prompt.empty();
         more -= more > 0 ? 1 : 0)
      prompt.push_back(static_cast<std::int32_t>(4 + random() % 36));
    prompts.push_back(prompt);
  }
  return prompts;
}

std::vector<Tokens> tokens_of(const Model& model, const std::vector<Request>& requests,
                              const arch::GenerationLimits& limits) {
  std::vector<Tokens> tokens;
  for (const Answer& answer : answer_all(model.engine, requests, limits))
    tokens.push_back(answer.tokens);
  return tokens;
}

std::vector<arch::Architecture> writers() {
  std::vector<arch::Architecture> configs = hybrids_and_mixtures(/*dropout=*/0);
  configs.push_back(tiny("llama"));
  configs.push_back(tiny("gemma2", {{"sliding_window", 5}, {"attn_logit_softcapping", 1}}));
  return configs;
}

TEST(Generator, GivesTheLogProbabilitiesOfAPassWithoutACache) {
  data::Decoding decoding = decoding_of(6, 1);
  decoding.sampling.set_logprobs(0);
  for (unsigned seed = 0; const arch::Architecture& config : writers()) {
    SCOPED_TRACE(config.model_type);
    const Model model(config, lora_in_blocks());
    const std::vector<Tokens> prompts = branching_prompts(++seed, 4);
    std::vector<Request> requests;
    requests.reserve(prompts.size());
    for (const Tokens& prompt : prompts) requests.push_back({prompt, &decoding, requests.size()});
    for (auto prompt = prompts.begin();
         const Answer& answer : answer_all(model.engine, requests, {30, 100, 100'000})) {
      data::TokenizedRow row{*prompt, std::vector(prompt->size(), data::kNoLabel)};
      std::vector<float> found;
      for (const auto& chances : answer.chances) {
        row.ids.push_back(chances.front().token);
        row.labels.push_back(chances.front().token);
        found.push_back(chances.front().log_prob);
      }
      const Tensor wanted = score_tokens(model.engine, data::examples_in({&row, 1}), kWhole,
                                         std::ssize(answer.tokens), 1);
      EXPECT_TRUE(is_close(at::tensor(found), wanted[0].cpu(), 1e-5));
      ++prompt;
    }
  }
}

TEST(Generator, AnAnswerDependsOnNeitherItsNeighboursNorTheRoom) {
  std::array decodings = {decoding_of(9, 1), decoding_of(20, 0.7), decoding_of(5, 0),
                          decoding_of(4, 0)};
  decodings[1].sampling.set_top_p(0.9);
  decodings[1].repetition_penalty = 1.3;
  decodings[3].num_beams = 3;
  // The stand-in device runs a kernel's threads one after another.
  const bool is_quick = test_device().is_cpu();
  for (unsigned seed = 0; const arch::Architecture& config : writers()) {
    const Model model(config);
    for (int round = 0; round < (is_quick ? 4 : 1); ++round) {
      SCOPED_TRACE(testing::PrintToString(std::pair(config.model_type, ++seed)));
      const std::vector<Tokens> prompts = branching_prompts(seed, is_quick ? 10 : 4);
      std::vector<Request> requests;
      std::vector<Tokens> alone;
      for (const Tokens& prompt : prompts) {
        requests.push_back(
            {prompt, &decodings.at((seed + requests.size()) % decodings.size()), requests.size()});
        alone.push_back(tokens_of(model, {requests.back()}, kRoomy).front());
      }
      const std::vector<arch::GenerationLimits> all = {
          {7, 100, 128}, kRoomy, {1000, 4, 100'000}, {1, 1, 0}, {1000, 100, 96, false}};
      for (const arch::GenerationLimits& limits : std::span(all).first(is_quick ? all.size() : 2))
        EXPECT_EQ(tokens_of(model, requests, limits), alone);
    }
  }
}

TEST(Generator, ReadsAndStoresAPromptOnceAndFreesWhatHasEnded) {
  for (const arch::Architecture& config : {tiny("llama"), writers().front()}) {
    const Model model(config);
    const Tokens prompt(4 * ops::kPageTokens + 1, 7);
    data::Decoding decoding = decoding_of(3, 1);
    decoding.end_tokens.clear();
    Generator generator(model.engine, kRoomy);
    for (std::uint64_t seed = 0; seed < 6; ++seed) generator.add({prompt, &decoding, seed});
    generator.cancel(4);
    std::set<Generator::Id> ended;
    while (!generator.is_idle()) {
      generator.step([&](Generator::Id id, const Answer&, bool has_ended) {
        if (has_ended) ended.insert(id);
      });
    }
    EXPECT_THAT(ended, testing::ElementsAre(0, 1, 2, 3, 5));
    EXPECT_EQ(generator.counts().tokens_read, 4 * ops::kPageTokens + 5 * 3);
    EXPECT_EQ(generator.counts().most_pages, 4 + 5);
    EXPECT_EQ(generator.pages_in_use(), 0);
  }
}

TEST(Generator, AdaptersShareABaseAndAPass) {
  data::Decoding decoding = decoding_of(6, 0.05);
  decoding.end_tokens.clear();
  const Tokens prompt = branching_prompts(0, 1).front();
  for (const arch::Architecture& config : {tiny("llama"), writers().front()}) {
    const Model base(config);
    std::deque<adapters::GuestAdapter> guests;
    std::vector<Request> requests = {{prompt, &decoding}};
    std::vector<Tokens> wanted = tokens_of(base, requests, kRoomy);
    for (arch::LoraConfig adapter :
         {arch::LoraConfig{.rank = 4, .alpha = 90, .targets = {"all-linear"}},
          arch::LoraConfig{.rank = 2, .alpha = 200, .targets = {"v_proj", "up_proj"}}}) {
      const Model tuned(config, adapter);
      wanted.push_back(tokens_of(tuned, {requests.front()}, kRoomy).front());
      const TemporaryFolder folder;
      models::TensorShards shards;
      for (const models::View& view : tuned.network.parameters().trained_views())
        shards.emplace_back(tuned.network.parameters().master_of(view)).name =
            adapters::kPeftPrefix + view.name;
      parallel::write_together({}, folder.path(), {"adapter_model", shards});
      adapter.write_out_targets(config);
      write_json(folder.path() / "adapter_config.json", adapter.to_peft("base", "", config));
      requests.push_back(
          {prompt, &decoding, 0, &guests.emplace_back(base.network, folder.path()).terms()});
    }
    EXPECT_EQ(std::set(wanted.begin(), wanted.end()).size(), 3);
    EXPECT_EQ(tokens_of(base, requests, kRoomy), wanted);
  }
}

TEST(Sampling, FollowsTheProbabilitiesThatItsRuleKeeps) {
  const int draws = test_device().is_cpu() ? 40'000 : 400;
  const Tensor logits =
      at::tensor({0.1F, 0.4F, 0.2F, 0.3F}).log().repeat({draws, 1}).to(test_device());
  const std::vector<std::pair<ops::SamplingRule, std::vector<double>>> cases = {
      {{1}, {1, 4, 2, 3}},          {{0.5F}, {1, 16, 4, 9}},
      {{1, 1}, {0, 1, 0, 0}},       {{1, 2}, {0, 4, 0, 3}},
      {{1, 0, 0.5F}, {0, 4, 0, 3}}, {{1, 0, 1, 0.3F}, {0, 4, 2, 3}},
      {{1, 2, 0.5F}, {0, 1, 0, 0}}, {{0.5F, 0, 1, 0.3F}, {0, 16, 0, 9}}};
  for (const auto& [rule, weights] : cases) {
    std::vector rules(draws, rule);
    for (int draw = 0; draw < draws; ++draw)
      rules[draw].key = static_cast<std::int32_t>(ops::derive(0, draw));
    const Tensor counts = ops::sample(tuned_plan(), logits, rules).cpu().bincount({}, 4);
    const Tensor chances = at::tensor(weights) / at::tensor(weights).sum();
    const Tensor deviations = (chances * (1 - chances) * draws).sqrt();
    EXPECT_TRUE((counts - chances * draws).abs().le(4 * deviations).all().item<bool>())
        << counts << chances;
  }
}

}  // namespace
}  // namespace hone::train
