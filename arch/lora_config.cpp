#include "arch/lora_config.h"

#include <absl/strings/str_replace.h>

#include <cmath>
#include <set>

#include "arch/modules.h"
#include "common/base/pattern.h"
#include "common/base/text.h"
#include "common/spec/resolve.h"

namespace hone::arch {
namespace {

// Every other key must be off, which also covers those that later versions of PEFT add.
void refuse_other_features(const Json& json) {
  static const std::set<std::string> kUnderstood = {
      "r",         "lora_alpha",    "lora_dropout",   "use_rslora",
      "peft_type", "peft_version",  "target_modules", "modules_to_save",
      "task_type", "auto_mapping",  "inference_mode", "base_model_name_or_path",
      "revision",  "megatron_core", "fan_in_fan_out", "qalora_group_size"};
  Problems problems;
  for (const auto& [key, value] : json.items()) {
    const bool off = value.empty() || value == false || value == "none";
    // The other ways to start an adapter also change the base model's weights.
    const bool plain_start = key == "init_lora_weights" && (value == true || value == "gaussian");
    if (!off && !plain_start && !kUnderstood.contains(key)) {
      problems.add("adapter_config.json: {}: {} is not supported", key, value.dump());
    }
  }
  problems.refuse_if_any();
}

bool ends_with_any(const std::string& path, const std::vector<std::string>& ends) {
  return std::ranges::any_of(ends, [&](const auto& end) { return path_ends_with(path, end); });
}

void refuse_unmatched(const char* key, const std::vector<std::string>& wanted,
                      const std::vector<std::string>& paths,
                      bool (*matches)(const std::string&, const std::string&)) {
  std::set<std::string> names;
  for (const std::string& path : paths) names.insert(path.substr(path.rfind('.') + 1));
  for (const std::string& end : wanted) {
    if (end == "all-linear" ||
        std::ranges::any_of(paths, [&](const auto& path) { return matches(path, end); }))
      continue;
    refuse("{}: '{}' matches none of the modules {}{}", key, end, fmt::join(names, ", "),
           suggestion(end, {names.begin(), names.end()}));
  }
}

// PEFT would also find these ends in the tower, so it is given whole paths.
std::string in_language_model(const std::vector<std::string>& ends) {
  const auto escaped = [](const std::string& text) {
    return absl::StrReplaceAll(text, {{".", "\\."}});
  };
  return fmt::format(R"((?={}\.|{}$)(.*\.)?({}))", escaped(kLanguageModule), kHeadModule,
                     escaped(fmt::to_string(fmt::join(ends, "|"))));
}

}  // namespace

bool path_ends_with(const std::string& path, const std::string& end) {
  return ("." + path).ends_with("." + end);
}

bool is_saved_as(const std::string& module, const std::string& name) {
  const bool sees_images = module.starts_with(kTowerModule) || module.starts_with(kProjectorModule);
  return sees_images ? (module + ".").find("." + name + ".") != std::string::npos
                     : path_ends_with(module, name);
}

std::optional<LoraConfig> LoraConfig::of_job(const v1::JobSpec& spec, const ModelConfig& model,
                                             const std::optional<std::filesystem::path>& adapter) {
  if (!adapter && !spec::uses_lora(spec)) return std::nullopt;
  LoraConfig config =
      adapter ? from_peft(read_json(*adapter / "adapter_config.json")) : from_spec(spec, model);
  const auto names_embeddings = [](const std::string& module) {
    return path_ends_with(module, "shared") || path_ends_with(module, "embed_tokens");
  };
  if (model.encoder && std::ranges::any_of(config.modules_to_save, names_embeddings))
    refuse(
        "modules_to_save: PEFT would untie the embeddings that the encoder and the decoder share; "
        "train every weight instead");
  return config;
}

LoraConfig LoraConfig::from_spec(const v1::JobSpec& spec, const ModelConfig& model) {
  const bool like_trl = spec.use_peft();
  LoraConfig config;
  config.rank = spec.has_lora_r() ? spec.lora_r() : 16;
  config.alpha = like_trl ? 32 : 2 * static_cast<double>(config.rank);
  if (spec.has_lora_alpha()) config.alpha = spec.lora_alpha();
  config.dropout = like_trl && !spec.has_lora_dropout() ? 0.05 : spec.lora_dropout();
  config.rank_stabilised = spec.use_rslora();
  config.targets.assign(spec.lora_target_modules().begin(), spec.lora_target_modules().end());
  if (config.targets.empty()) {
    config.targets = like_trl ? model.peft_targets : std::vector<std::string>{"all-linear"};
  }
  config.modules_to_save.assign(spec.modules_to_save().begin(), spec.modules_to_save().end());
  if (!model.vision) return config;
  config.only_in_language_model = true;
  if (!config.saves(kProjectorModule)) config.modules_to_save.emplace_back("multi_modal_projector");
  if (!spec.freeze_vision_tower() && !config.saves(kTowerModule))
    config.modules_to_save.emplace_back("vision_tower");
  return config;
}

LoraConfig LoraConfig::from_peft(const Json& json) {
  Fields fields(json, "adapter_config.json");
  if (const auto type = fields.require<std::string>("peft_type"); type != "LORA") {
    refuse("adapter_config.json: peft_type is {}, but Hone knows only LORA", type);
  }
  refuse_other_features(json);
  LoraConfig config{.is_from_peft = true};
  config.rank = fields.require<std::int64_t>("r");
  config.alpha = fields.get("lora_alpha", 8.0);
  config.dropout = fields.get("lora_dropout", 0.0);
  if (config.rank < 1 || config.rank > 65535 || config.dropout < 0 || config.dropout >= 1) {
    refuse("adapter_config.json: r or lora_dropout is out of range");
  }
  config.rank_stabilised = fields.get("use_rslora", false);
  config.modules_to_save = fields.get<std::vector<std::string>>("modules_to_save", {});
  const auto targets = fields.require<Json>("target_modules");
  if (targets == "all-linear") {
    config.targets = {targets};
  } else if (targets.is_string()) {
    config.pattern = targets;
  } else {
    config.targets = fields.require<std::vector<std::string>>("target_modules");
  }
  return config;
}

Json LoraConfig::to_peft(const std::string& base, const std::string& commit,
                         const ModelConfig& model) const {
  // Readers that are typed, unlike PEFT, expect a whole number here when it is one.
  const bool whole = alpha == std::trunc(alpha);
  return {{"peft_type", "LORA"},
          {"task_type", model.encoder ? "SEQ_2_SEQ_LM" : "CAUSAL_LM"},
          {"base_model_name_or_path", base},
          {"revision", commit.empty() ? Json() : Json(commit)},
          {"r", rank},
          {"lora_alpha", whole ? Json(static_cast<std::int64_t>(alpha)) : Json(alpha)},
          {"lora_dropout", dropout},
          {"use_rslora", rank_stabilised},
          {"target_modules", pattern                  ? Json(*pattern)
                             : only_in_language_model ? Json(in_language_model(targets))
                                                      : Json(targets)},
          {"modules_to_save", modules_to_save.empty() ? Json() : Json(modules_to_save)},
          {"fan_in_fan_out", model.assembly == Assembly::kGpt2},
          {"bias", "none"},
          {"inference_mode", true}};
}

bool LoraConfig::adapts(const std::string& module, bool in_block) const {
  if (saves(module)) return false;
  if (pattern) return Pattern(*pattern, "adapter_config.json: target_modules").matches(module);
  if (only_in_language_model && module != kHeadModule && !module.starts_with(kLanguageModule))
    return false;
  return ends_with_any(module, targets) ||
         (in_block && std::ranges::count(targets, "all-linear") > 0);
}

void LoraConfig::check_modules(const ModelConfig& model) const {
  using enum ModuleShape::Role;
  std::vector<std::string> linears;
  std::vector<std::string> all;
  bool trains = false;
  const std::vector<ModuleShape> modules = modules_of(model);
  for (std::size_t at = 0; at < modules.size(); ++at) {
    const ModuleShape& module = modules[at];
    if (module.is_idle) continue;
    all.push_back(module.path);
    if (module.input == ModuleShape::Input::kAsTheLast &&
        saves(module.path) != saves(modules[at - 1].path))
      refuse("modules_to_save: {} is fused with its neighbours, so name all of them or none",
             module.path);
    const bool is_language = module.component == Component::kLanguage;
    const bool is_linear = (module.role == kLinear || module.role == kHead) &&
                           (is_language || !only_in_language_model);
    if (is_linear) linears.push_back(module.path);
    trains |=
        saves(module.path) || (is_linear && adapts(module.path, is_language && module.block > 0));
  }
  if (!is_from_peft) {
    refuse_unmatched("modules_to_save", modules_to_save, all, is_saved_as);
    refuse_unmatched("lora_target_modules", targets, linears, path_ends_with);
  }
  if (!trains) refuse("the adapter's target_modules match nothing");
}

bool LoraConfig::saves(const std::string& module) const {
  return std::ranges::any_of(modules_to_save,
                             [&](const std::string& name) { return is_saved_as(module, name); });
}

bool LoraConfig::unties_embeddings() const {
  return std::ranges::any_of(modules_to_save, [](const std::string& module) {
    return ends_with_any(module, {kHeadModule, "embed_tokens", "wte"});
  });
}

double LoraConfig::scale() const {
  return alpha / (rank_stabilised ? std::sqrt(rank) : static_cast<double>(rank));
}

}  // namespace hone::arch
