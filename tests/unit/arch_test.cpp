#include "arch/families/towers.h"
#include "arch/plan/flops.h"
#include "arch/plan/planner.h"
#include "tests/unit/expect_error.h"

namespace hone::arch {
namespace {

constexpr std::int64_t kGiB = 1 << 30;

Architecture llama_8b(const Json& more = Json::object()) {
  Json config = {{"model_type", "llama"},   {"vocab_size", 128256},
                 {"hidden_size", 4096},     {"intermediate_size", 14336},
                 {"num_hidden_layers", 32}, {"num_attention_heads", 32},
                 {"num_key_value_heads", 8}};
  config.update(more);
  return parse_architecture(config);
}

std::vector<float> frequencies_of(const Json& more) {
  return llama_8b(more).decoder().blocks.front().op<Attention>().rope->frequencies;
}

TEST(Architecture, BothSpellingsOfRopeAgree) {
  const Json scaling = {{"type", "linear"}, {"factor", 4}};
  Json parameters = {{"rope_type", "linear"}, {"factor", 4}, {"rope_theta", 5e5}};
  const auto frequencies = frequencies_of({{"rope_theta", 5e5}, {"rope_scaling", scaling}});
  EXPECT_EQ(frequencies, frequencies_of({{"rope_parameters", parameters}}));
  EXPECT_FLOAT_EQ(frequencies[32], 0.25F / std::sqrt(5e5F));
}

TEST(Architecture, WhatIsNotImplementedIsRefusedByName) {
  const std::vector<std::pair<Json, std::string>> cases = {
      {{{"model_type", "mamba"}},
       "'mamba' is not supported; Hone knows bart, bert, cambrian_llama,"},
      {{{"rope_scaling", {{"rope_type", "dynamic"}}}}, "rope_type 'dynamic'"},
      {{{"partial_rotary_factor", 0.5}}, "partial_rotary_factor"},
      {{{"hidden_act", "relu2"}}, "hidden_act 'relu2'"},
      {{{"quantization_config", {{"bits", 4}}}}, "quantization_config"},
      {{{"num_attention_heads", 0}}, "num_attention_heads cannot be 0"},
      {{{"hidden_size", "large"}}, "hidden_size"},
      {{{"per_layer_config", {{"0", {{"head_dim", 8}}}}}}, "per_layer_config is not supported"},
      {{{"model_type", "granitemoehybrid"}}, "Mamba layers"},
      {{{"model_type", "granitemoehybrid"}, {"layer_types", {"attention"}}}, "num_local_experts"},
      {{{"model_type", "mixtral"}, {"router_jitter_noise", 0.01}},
       "router_jitter_noise: 0.01 is not supported; Hone has only 0"},
      {{{"model_type", "mixtral"}, {"num_experts_per_tok", 9}}, "cannot pick 9 of 8 experts"},
      {{{"model_type", "gpt_oss"}, {"swiglu_limit", 10}}, "swiglu_limit"},
      {{{"model_type", "gemma3_text"}, {"use_bidirectional_attention", true}}, "use_bidirectional"},
      {{{"model_type", "gemma4_text"}, {"use_bidirectional_attention", "all"}},
       "use_bidirectional"},
      {{{"model_type", "gemma4_text"}, {"per_layer_config", {{"5", {{"sliding_window", 8}}}}}},
       "sliding_window"},
      {{{"model_type", "llava"}, {"text_config", {{"model_type", "gemma2"}}}},
       "this one is gemma2"}};
  for (const auto& [change, words] : cases) EXPECT_THAT([&] { llama_8b(change); }, Refuses(words));
}

TEST(Modules, HaveOnePathEachAndUnitsInRunningOrder) {
  for (const auto& [type, family] : families()) {
    SCOPED_TRACE(type);
    const Architecture model = parse_architecture(family.example);
    std::set<std::string> paths;
    std::size_t unit = 0;
    std::vector<Module> modules = modules_of(model);
    // The blocks of a stack that runs within the decoder are listed before the decoder's.
    if (model.find(Role::kAggregator)) std::ranges::stable_sort(modules, {}, &Module::unit);
    for (const Module& module : modules) {
      for (const Module::Part& part : module.parts) {
        EXPECT_TRUE(paths.insert(part.path).second) << part.path;
        EXPECT_EQ(model.files.path_of(model.files.name_in_files(part.path)), part.path);
      }
      if (module.unit == 0 || module.is_unused) continue;
      EXPECT_THAT(module.unit, testing::AnyOf(unit, unit + 1)) << module.path();
      unit = module.unit;
    }
    EXPECT_EQ(unit + 1, units_of(model, model.decoder()).blocks.back() + 1);
  }
}

TEST(Modules, ABlockWithinTheDecoderIsNumberedAfterTheOneThatItFollows) {
  Json config = families().at("cambrian_llama").example;
  config.update({{"start_of_vision_sampler_layers", 1}, {"stride_of_vision_sampler_layers", 3}});
  const Architecture model = parse_architecture(config);
  const StackUnits decoder = units_of(model, model.decoder());
  const StackUnits within = units_of(model, model.stacks.end()[-2]);
  ASSERT_EQ(within.blocks.size(), 10U);
  for (std::size_t index = 0; index < within.blocks.size(); ++index)
    EXPECT_EQ(within.blocks[index], decoder.blocks[1 + 3 * index] + 1);
}

// A refusal may come in the middle of any initialiser, and must leave nothing half destroyed.
void expect_refusals(const Json& good, const std::function<void(Fields&)>& describe) {
  Fields fields(good, "config.json");
  describe(fields);
  for (const std::string& key : fields.asked()) {
    for (const Json& value : {Json(-1), Json(0), Json(3), Json("text"), Json{{"key", 1}}}) {
      Json changed = good;
      changed[key] = value;
      Fields bad(changed, "config.json");
      try {
        describe(bad);
      } catch (const Error& error) {
        EXPECT_EQ(error.code(), Code::kInvalidArgument) << key << ": " << value;
      }
    }
  }
}

TEST(Architecture, AnyValueOfAnySettingIsTakenOrRefused) {
  const Json small = {{"num_hidden_layers", 1}, {"vocab_size", 60000}};
  for (const auto& [type, family] : families()) {
    Json config = family.example;
    Json& text = config.contains("text_config") ? config["text_config"] : config;
    text.update(small);
    if (text.contains("num_kv_shared_layers")) text["num_hidden_layers"] = 12;
    if (text.contains("connector_only")) text["num_hidden_layers"] = 26;
    expect_refusals(config, family.describe);
  }
  expect_refusals(small, describe_clip_like);
}

TEST(Lora, EachFamilyHasItsDefaultTargets) {
  for (const auto& [type, family] : families()) {
    const Architecture model = parse_architecture(family.example);
    v1::JobSpec spec;
    spec.set_use_peft(true);
    EXPECT_NO_THROW(LoraConfig::of_job(spec, model, {})->check_modules(model)) << type;
  }
}

TEST(Lora, ATargetThatMatchesNothingListsTheModules) {
  const LoraConfig config{.rank = 1, .targets = {"q_proj", "c_attn"}};
  EXPECT_THAT(
      [&] { config.check_modules(llama_8b()); },
      Refuses("'c_attn' matches none of the modules down_proj, gate_proj, k_proj, lm_head"));
}

TEST(Memory, CountsLlama8bExactly) { EXPECT_EQ(parameter_count(llama_8b()), 8'030'261'248); }

// As transformers counts the defaults of each.
TEST(Memory, CountsTheNewerFamiliesExactly) {
  const std::map<std::string, std::int64_t> counts = {{"gpt_oss", 116'829'156'672},
                                                      {"mixtral", 46'702'792'704},
                                                      {"qwen3_moe", 15'350'731'776},
                                                      {"qwen3_5_text", 8'953'803'264},
                                                      {"qwen3_5_moe_text", 34'660'610'688},
                                                      {"gemma2", 2'614'341'888},
                                                      {"gemma3_text", 2'628'658'432},
                                                      {"gemma4_text", 5'077'177'856},
                                                      {"gemma4_unified_text", 3'010'758'400},
                                                      {"olmo3", 6'888'624'128},
                                                      {"smollm3", 3'075'098'624},
                                                      {"ministral3", 8'489'553'920}};
  for (const auto& [type, count] : counts)
    EXPECT_EQ(parameter_count(parse_architecture({{"model_type", type}})), count) << type;
}

// Llama 3.1 8B under LoRA, on a GPU.
struct Planned {
  v1::JobSpec spec;
  v1::Summary rows;
  std::optional<MemoryModel> model;
  std::optional<Planner> planner;

  explicit Planned(std::int64_t longest, bool in_4_bits = false) {
    spec.set_train_file("rows");
    spec.set_lora_r(8);
    spec.set_load_in_4bit(in_4_bits);
    rows.set_longest_example(longest);
    const Architecture config = llama_8b();
    const std::optional lora = LoraConfig::of_job(spec, config, {});
    model.emplace(config, spec, lora, choose_kernels({spec, config, lora}, Abilities::of_card(90)));
    planner.emplace(*model, spec, rows);
  }
};

TEST(Planner, RecomputesOnlyTheBlocksThatTheLongestExampleNeeds) {
  const Planned job(4096);
  const Layout roomy = job.planner->plan(80 * kGiB);
  EXPECT_EQ(roomy.recomputed_blocks, 0);
  EXPECT_GE(roomy.tokens_per_pass, 2 * 4096);

  const Layout tight = job.planner->plan(24 * kGiB);
  EXPECT_GT(tight.recomputed_blocks, job.planner->plan(30 * kGiB).recomputed_blocks);
  EXPECT_LT(tight.recomputed_blocks, 32);
  EXPECT_GE(tight.tokens_per_pass, 4096);
  EXPECT_FALSE(tight.inputs_on_host);
}

TEST(Planner, FitsQloraOnSmallCards) {
  EXPECT_LE(Planned(2048, true).planner->least_device_bytes(), 8 * kGiB);
  EXPECT_GT(Planned(2048).planner->least_device_bytes(), 16 * kGiB);
  const Planned long_rows(32768, true);
  EXPECT_LE(long_rows.planner->least_device_bytes(), 24 * kGiB);
  EXPECT_TRUE(long_rows.planner->plan(long_rows.planner->least_device_bytes()).inputs_on_host);
}

TEST(Planner, ShrinksPassesFirstAndComesToAnEnd) {
  const Planned job(100);
  std::vector<Layout> tried = {{4096, 4096}};
  while (const auto next = job.planner->shrink(tried.back(), 800, 100)) tried.push_back(*next);
  EXPECT_EQ(tried.at(1).tokens_per_pass, 400);
  EXPECT_EQ(tried.at(3).recomputed_blocks, 0);
  EXPECT_EQ(tried.back().tokens_per_pass, 100);
  EXPECT_EQ(tried.back().recomputed_blocks, 32);
  EXPECT_TRUE(tried.back().inputs_on_host);
}

TEST(Flops, CountProductsByWeightAndAttentionByVisiblePair) {
  constexpr double kHead = 4096.0 * 128256;
  constexpr double kBlocks = 8'030'261'248 - 2 * kHead - 65 * 4096;
  EXPECT_EQ(flops_of(llama_8b(), 10, 3, true).block_products, 6 * kBlocks * 10);
  EXPECT_EQ(flops_of(llama_8b(), 10, 3, false).block_products, 4 * kBlocks * 10);
  EXPECT_EQ(flops_of(llama_8b(), 10, 3, true).head_and_attention,
            6 * kHead * 3 + 12.0 * 55 * 4096 * 32);
  const Architecture windowed = llama_8b({{"model_type", "mistral"}, {"sliding_window", 2}});
  EXPECT_EQ(flops_of(windowed, 10, 0, true).head_and_attention, 12.0 * 19 * 4096 * 32);
}

TEST(Flops, APeakIsKnownOnlyForAWholeKnownCard) {
  EXPECT_EQ(peak_flops_of("NVIDIA H100 80GB HBM3"), 989e12);
  EXPECT_EQ(peak_flops_of("NVIDIA H100 PCIe"), 756e12);
  for (const char* card : {"NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA RTX A1000", ""}) {
    EXPECT_EQ(peak_flops_of(card), std::nullopt) << card;
  }
}

}  // namespace
}  // namespace hone::arch
