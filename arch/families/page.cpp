// The table of families against features. Each cell is read from a family's description.
#include <fmt/ranges.h>

#include "arch/families/families.h"
#include "arch/lora_config.h"
#include "arch/modules.h"

namespace hone::arch {
namespace {

constexpr const char* kIntroduction = R"(# Families

<!-- `hone families` writes this page. -->

Hone knows a model by the `model_type` in its `config.json`. Each of these trains every weight, LoRA and QLoRA, in each dtype and
at each stage of ZeRO. Each also resumes exactly and exports with its adapter merged, and those that have `sft` generate with a cache.
[Models](models.md) explains what differs, and [Methods](methods.md) what each method learns.

| `model_type` | Models | Reads | Has | Methods | `all-linear` reaches experts | GGUF | `dtype` on a T4 |
|---|---|---|---|---|---|---|---|
)";

const char* inputs_of(const Architecture& model) {
  if (model.vision) return "text, images";
  return model.carries_towers ? "text; its towers are kept" : "text";
}

std::string traits_of(const Architecture& model) {
  const auto attends = [&](const auto& trait) {
    bool found = false;
    for_each_op<Attention>(model.decoder(), [&](const Attention& layer) {
      found |= static_cast<bool>(std::invoke(trait, layer));
    });
    return found;
  };
  std::vector<const char*> traits;
  for (const auto& [has, name] : std::initializer_list<std::pair<bool, const char*>>{
           {model.seq2seq.has_value(), "an encoder"},
           {!model.is_causal(), "only an encoder"},
           {model.count_of<DeltaNet>() > 0, "delta nets"},
           {model.count_of<Experts>() > 0, "experts"},
           {model.router_aux_loss_coef.has_value(), "a balancing loss"},
           {model.find(Role::kAggregator) != nullptr, "several towers"},
           {model.vision && model.vision->is_native(), "native resolution"},
           {attends(&Attention::window), "sliding windows"},
           {attends(&Attention::sinks), "sinks"},
           {attends(&Attention::borrows_keys), "shared keys"},
           {attends(&Attention::soft_cap) || model.head.soft_cap > 0, "soft caps"},
           {model.decoder().text_input().layer_inputs.has_value(), "embeddings for each layer"}}) {
    if (has) traits.push_back(name);
  }
  return fmt::to_string(fmt::join(traits, ", "));
}

const char* methods_of(const Architecture& model) {
  if (model.seq2seq) return "sft";
  if (model.gives_scores) return "reward, classify";
  return model.score_head ? "all" : "sft, dpo, kto";
}

const char* reach_of_all_linear(const Architecture& model) {
  if (model.count_of<Experts>() == 0) return "";
  LoraConfig lora{.rank = 1, .targets = {"all-linear"}};
  lora.write_out_targets(model);
  const auto is_adapted_stack = [&](const Module& module) {
    return module.kind == Module::Kind::kExperts && lora.adapts(module);
  };
  return std::ranges::any_of(modules_of(model), is_adapted_stack) ? "yes" : "no";
}

}  // namespace

std::string families_page() {
  std::string page = kIntroduction;
  for (const auto& [type, family] : families()) {
    const Architecture model = parse_architecture(family.example);
    page += fmt::format("| `{}` | {} | {} | {} | {} | {} | {} | {} |\n", type, family.models,
                        inputs_of(model), traits_of(model), methods_of(model),
                        reach_of_all_linear(model), model.gguf ? "yes" : "no",
                        model.overflows_fp16 ? "fp32" : "fp16");
  }
  return page;
}

}  // namespace hone::arch
