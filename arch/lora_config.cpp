#include "arch/lora_config.h"

#include <absl/strings/str_replace.h>

#include <cmath>
#include <ranges>
#include <set>

#include "arch/modules.h"
#include "common/spec/resolve.h"

namespace hone::arch {
namespace {

constexpr std::int64_t kLargestRank = 65535;

// Every other key must be off, which also covers those that later versions of PEFT add.
void refuse_other_features(const Json& json) {
  static const std::set<std::string> kUnderstood = {"r",
                                                    "lora_alpha",
                                                    "lora_dropout",
                                                    "use_rslora",
                                                    "peft_type",
                                                    "peft_version",
                                                    "target_modules",
                                                    "modules_to_save",
                                                    "task_type",
                                                    "auto_mapping",
                                                    "inference_mode",
                                                    "base_model_name_or_path",
                                                    "revision",
                                                    "megatron_core",
                                                    "fan_in_fan_out",
                                                    "qalora_group_size",
                                                    "target_parameters",
                                                    "rank_pattern",
                                                    "alpha_pattern"};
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

Json read_patterns(Fields& fields, const std::string& key, double least) {
  Json patterns = fields.get(key, Json::object());
  const auto is_in_range = [&](const Json& value) {
    return value.is_number() && value >= least && value <= 2 * kLargestRank;
  };
  if (!patterns.is_object() || !std::all_of(patterns.begin(), patterns.end(), is_in_range))
    refuse("adapter_config.json: {} is out of range", key);
  return patterns;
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
  config.write_out_targets(model);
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
  config.target_parameters.assign(spec.lora_target_parameters().begin(),
                                  spec.lora_target_parameters().end());
  if (config.targets.empty())
    config.targets = like_trl ? model.peft_targets : std::vector<std::string>{"all-linear"};
  // PEFT would ask for targets. These are what it takes of Llama.
  if (config.targets.empty() && config.target_parameters.empty())
    config.targets = {"q_proj", "v_proj"};
  config.only_in_text = model.carries_towers;
  config.modules_to_save.assign(spec.modules_to_save().begin(), spec.modules_to_save().end());
  for (const std::string& name :
       model.gives_scores ? model.score_head->saved_as : std::vector<std::string>()) {
    if (std::ranges::count(config.modules_to_save, name) == 0)
      config.modules_to_save.push_back(name);
  }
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
  if (config.rank < 1 || config.rank > kLargestRank || config.dropout < 0 || config.dropout >= 1) {
    refuse("adapter_config.json: r or lora_dropout is out of range");
  }
  config.rank_stabilised = fields.get("use_rslora", false);
  config.modules_to_save = fields.get<std::vector<std::string>>("modules_to_save", {});
  config.target_parameters = fields.get<std::vector<std::string>>("target_parameters", {});
  config.rank_pattern = read_patterns(fields, "rank_pattern", 1);
  config.alpha_pattern = read_patterns(fields, "alpha_pattern", 0);
  if (!config.target_parameters.empty() && !fields.find<Json>("target_modules")) return config;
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
  const auto is_transposed = [](const Module& module) {
    return module.is_product() && module.transposed;
  };
  Json json = {
      {"peft_type", "LORA"},
      {"task_type", model.gives_scores ? "SEQ_CLS"
                    : model.seq2seq    ? "SEQ_2_SEQ_LM"
                                       : "CAUSAL_LM"},
      {"base_model_name_or_path", base},
      {"revision", commit.empty() ? Json() : Json(commit)},
      {"r", rank},
      {"lora_alpha", whole ? Json(static_cast<std::int64_t>(alpha)) : Json(alpha)},
      {"lora_dropout", dropout},
      {"use_rslora", rank_stabilised},
      {"target_modules", pattern                            ? Json(*pattern)
                         : only_in_text && !targets.empty() ? Json(pattern_for_text(targets, model))
                                                            : Json(targets)},
      {"modules_to_save", modules_to_save.empty() ? Json() : Json(modules_to_save)},
      {"fan_in_fan_out", std::ranges::any_of(modules_of(model), is_transposed)},
      {"bias", "none"},
      {"inference_mode", true}};
  if (!target_parameters.empty())
    json.update({{"target_parameters", target_parameters},
                 {"rank_pattern", rank_pattern},
                 {"alpha_pattern", alpha_pattern}});
  return json;
}

}  // namespace hone::arch
