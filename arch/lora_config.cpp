#include "arch/lora_config.h"

#include <absl/strings/str_replace.h>

#include <cmath>
#include <ranges>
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

// By whole parts, so that `proj` is no end of `self_attn.q_proj`.
bool path_ends_with(const std::string& path, const std::string& end) {
  return ("." + path).ends_with("." + end);
}

bool ends_with_any(const std::string& path, const std::vector<std::string>& ends) {
  return std::ranges::any_of(ends, [&](const auto& end) { return path_ends_with(path, end); });
}

// A name in `modules_to_save` is the end of a module's path. Outside the text stacks, it may also
// name a module that holds others, such as the whole tower.
bool is_saved_as(const Module& module, const Module::Part& part, const std::string& name) {
  const bool is_bare = module.kind == Module::Kind::kBareTensor;
  const std::string path = is_bare ? part.path.substr(0, part.path.rfind('.')) : part.path;
  return is_text(module.role) ? path_ends_with(path, name)
                              : (path + ".").find("." + name + ".") != std::string::npos;
}

bool is_saved(const Module& module, const Module::Part& part,
              const std::vector<std::string>& names) {
  return std::ranges::any_of(names,
                             [&](const auto& name) { return is_saved_as(module, part, name); });
}

template <class Matcher>
void refuse_unmatched(const char* key, const std::vector<std::string>& wanted,
                      const std::vector<Module>& modules, const Matcher& matches) {
  for (const std::string& name : wanted) {
    std::set<std::string> known;
    bool is_matched = name == "all-linear";
    for (const Module& module : modules) {
      for (const Module::Part& part : module.parts) {
        is_matched |= matches(module, part, name);
        if (module.kind != Module::Kind::kBareTensor) known.insert(last_part(part.path));
      }
    }
    if (!is_matched)
      refuse("{}: '{}' matches none of the modules {}{}", key, name, fmt::join(known, ", "),
             suggestion(name, {known.begin(), known.end()}));
  }
}

// PEFT would also find these ends in the tower, so it is given a pattern for whole paths.
std::string pattern_for_text(const std::vector<std::string>& ends, const Architecture& model) {
  const auto escaped = [](const std::string& text) {
    return absl::StrReplaceAll(text, {{".", "\\."}});
  };
  return fmt::format(R"((?={}\.|{}$)(.*\.)?({}))", escaped(model.decoder().path), model.head.path,
                     escaped(fmt::to_string(fmt::join(ends, "|"))));
}

}  // namespace

std::optional<LoraConfig> LoraConfig::of_job(const v1::JobSpec& spec, const Architecture& model,
                                             const std::optional<std::filesystem::path>& adapter) {
  if (!adapter && !spec::uses_lora(spec)) return std::nullopt;
  LoraConfig config =
      adapter ? from_peft(read_json(*adapter / "adapter_config.json")) : from_spec(spec, model);
  const auto names_embeddings = [&](const std::string& name) {
    return ends_with_any(
        name, {model.decoder().text_input().tokens.path, last_part(model.decoder().table_path())});
  };
  if (model.seq2seq && std::ranges::any_of(config.modules_to_save, names_embeddings))
    refuse(
        "modules_to_save: PEFT would untie the embeddings that the encoder and the decoder share; "
        "train every weight instead");
  return config;
}

LoraConfig LoraConfig::from_spec(const v1::JobSpec& spec, const Architecture& model) {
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
  // Beside an adapter, the stacks that read images are trained whole or not at all.
  for (const Stack& stack : model.stacks | std::views::reverse) {
    if (is_text(stack.role)) continue;
    config.only_in_text = true;
    const bool is_frozen = stack.role == Role::kTower && spec.freeze_vision_tower();
    if (!is_frozen && !ends_with_any(stack.path, config.modules_to_save))
      config.modules_to_save.push_back(last_part(stack.path));
  }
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
                         const Architecture& model) const {
  // Readers that are typed, unlike PEFT, expect a whole number here when it is one.
  const bool whole = alpha == std::trunc(alpha);
  return {{"peft_type", "LORA"},
          {"task_type", model.seq2seq ? "SEQ_2_SEQ_LM" : "CAUSAL_LM"},
          {"base_model_name_or_path", base},
          {"revision", commit.empty() ? Json() : Json(commit)},
          {"r", rank},
          {"lora_alpha", whole ? Json(static_cast<std::int64_t>(alpha)) : Json(alpha)},
          {"lora_dropout", dropout},
          {"use_rslora", rank_stabilised},
          {"target_modules", pattern        ? Json(*pattern)
                             : only_in_text ? Json(pattern_for_text(targets, model))
                                            : Json(targets)},
          {"modules_to_save", modules_to_save.empty() ? Json() : Json(modules_to_save)},
          {"fan_in_fan_out", std::ranges::any_of(modules_of(model), &Module::transposed)},
          {"bias", "none"},
          {"inference_mode", true}};
}

bool LoraConfig::adapts(const Module& module, const Module::Part& part) const {
  if (!module.is_product() || is_saved(module, part, modules_to_save)) return false;
  if (pattern) return Pattern(*pattern, "adapter_config.json: target_modules").matches(part.path);
  if (only_in_text && !is_text(module.role)) return false;
  return ends_with_any(part.path, targets) ||
         (module.in_text_block() && std::ranges::count(targets, "all-linear") > 0);
}

bool LoraConfig::adapts(const Module& module) const {
  return std::ranges::any_of(module.parts, [&](const auto& part) { return adapts(module, part); });
}

bool LoraConfig::saves(const Module& module) const {
  return is_saved(module, module.parts.front(), modules_to_save);
}

void LoraConfig::check_modules(const Architecture& model) const {
  std::vector<Module> modules = modules_of(model);
  std::erase_if(modules,
                [](const Module& module) { return module.is_unused || module.is_constant; });
  bool trains = false;
  for (const Module& module : modules) {
    for (const Module::Part& part : module.parts) {
      if (is_saved(module, part, modules_to_save) != saves(module))
        refuse("modules_to_save: {} is fused with its neighbours, so name all of them or none",
               part.path);
    }
    trains |= saves(module) || adapts(module);
  }
  if (!is_from_peft) {
    refuse_unmatched("modules_to_save", modules_to_save, modules, is_saved_as);
    std::erase_if(modules, [&](const Module& module) {
      return !module.is_product() || (only_in_text && !is_text(module.role));
    });
    refuse_unmatched("lora_target_modules", targets, modules,
                     [](const Module&, const Module::Part& part, const std::string& end) {
                       return path_ends_with(part.path, end);
                     });
  }
  if (!trains) refuse("the adapter's target_modules match nothing");
}

void LoraConfig::write_out_targets(const Architecture& model) {
  if (std::erase(targets, "all-linear") == 0) return;
  for (const Module& module : modules_of(model)) {
    if (!module.is_product() || !module.in_text_block()) continue;
    for (const Module::Part& part : module.parts) {
      if (!ends_with_any(part.path, targets)) targets.push_back(last_part(part.path));
    }
  }
}

bool LoraConfig::unties_embeddings(const Architecture& model) const {
  return ends_with_any(model.head.path, modules_to_save) ||
         ends_with_any(model.decoder().table_path(), modules_to_save);
}

double LoraConfig::scale() const {
  return alpha / (rank_stabilised ? std::sqrt(rank) : static_cast<double>(rank));
}

}  // namespace hone::arch
