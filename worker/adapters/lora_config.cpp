#include "worker/adapters/lora_config.h"

#include <cmath>
#include <set>

namespace hone::adapters {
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

}  // namespace

LoraConfig LoraConfig::from_spec(const v1::JobSpec& spec, const shapes::ModelConfig& model) {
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
  return config;
}

LoraConfig LoraConfig::from_peft(const Json& json) {
  Fields fields(json, "adapter_config.json");
  if (const auto type = fields.require<std::string>("peft_type"); type != "LORA") {
    refuse("adapter_config.json: peft_type is {}, but Hone knows only LORA", type);
  }
  refuse_other_features(json);

  LoraConfig config;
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
                         bool transposed_weights) const {
  // Readers that are typed, unlike PEFT, expect a whole number here when it is one.
  const bool whole = alpha == std::trunc(alpha);
  return {{"peft_type", "LORA"},
          {"task_type", "CAUSAL_LM"},
          {"base_model_name_or_path", base},
          {"revision", commit.empty() ? Json() : Json(commit)},
          {"r", rank},
          {"lora_alpha", whole ? Json(static_cast<std::int64_t>(alpha)) : Json(alpha)},
          {"lora_dropout", dropout},
          {"use_rslora", rank_stabilised},
          {"target_modules", pattern ? Json(*pattern) : Json(targets)},
          {"modules_to_save", modules_to_save.empty() ? Json() : Json(modules_to_save)},
          {"fan_in_fan_out", transposed_weights},
          {"bias", "none"},
          {"inference_mode", true}};
}

double LoraConfig::scale() const {
  return alpha / (rank_stabilised ? std::sqrt(rank) : static_cast<double>(rank));
}

}  // namespace hone::adapters
