#include "arch/lora_config.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>

#include <cmath>
#include <ranges>
#include <set>

#include "arch/modules.h"
#include "common/base/pattern.h"
#include "common/spec/adapters.h"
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
                                                    "alpha_pattern",
                                                    "use_dora",
                                                    "trainable_token_indices"};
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

Json checked_patterns(const Json& patterns, const std::string& key, bool are_ranks) {
  if (!patterns.is_object()) refuse("{} must be a mapping", key);
  for (const auto& [end, value] : patterns.items()) {
    const Pattern is_valid(end, key);
    if (!value.is_number() || value < (are_ranks ? 1 : 0) || value > 2 * kLargestRank ||
        (are_ranks && value != std::trunc(value.get<double>())))
      refuse("{} is out of range: '{}' has {}", key, end, value.dump());
  }
  return patterns;
}

// A head that is saved whole needs none, and then the embeddings must be saved too.
void choose_trainable_tokens(LoraConfig& config, const Architecture& model) {
  const std::vector<std::int32_t>& ids = model.new_tokens.to_learn;
  const std::string table = model.decoder().table_path();
  const bool saves_both =
      ends_with_any(table, config.modules_to_save) &&
      (model.gives_scores || ends_with_any(model.head.path, config.modules_to_save));
  if (ids.empty() || saves_both) return;
  if (const auto obstacle = config.obstacle_to_token_rows(model))
    refuse("the rows of single tokens cannot be trained, as {}", *obstacle);
  config.trainable_tokens[last_part(table)] = ids;
  if (!model.head.is_tied && !model.gives_scores) config.trainable_tokens[model.head.path] = ids;
}

// By the ends of their paths. PEFT saves no list of modules, but each of its items, and nothing
// that lies within what it saves.
std::vector<std::string> image_modules_to_save(const Architecture& model, bool freezes_towers) {
  std::vector<std::string> paths;
  for (const Stack& stack : model.stacks) {
    const auto holds_it = [&](const std::string& path) {
      return stack.path.starts_with(path + ".");
    };
    if (is_text(stack.role) || (stack.role == Role::kTower && freezes_towers) ||
        std::ranges::any_of(paths, holds_it))
      continue;
    const bool is_list = stack.blocks_path.empty() && !stack.blocks.empty();
    for (std::size_t index = 0; index < (is_list ? stack.blocks.size() : 1); ++index)
      paths.push_back(is_list ? stack.block_path(index) : stack.path);
  }
  std::vector<std::string> names;
  for (const std::string& path : paths | std::views::reverse) {
    const bool is_item = absl::ascii_isdigit(last_part(path).front());
    names.push_back(join_path(is_item ? last_part(parent_of(path)) : "", last_part(path)));
  }
  return names;
}

// PEFT would also find these ends in the tower, so it is given a pattern for whole paths.
std::string pattern_for_text(const std::vector<std::string>& ends, const Architecture& model) {
  const auto escaped = [](const std::string& text) {
    return absl::StrReplaceAll(text, {{".", "\\."}});
  };
  const Stack& decoder = model.decoder();
  const bool holds_tower = model.stacks.front().path.starts_with(decoder.path + ".");
  const std::string text =
      holds_tower ? join_path(decoder.path, decoder.blocks_path) : decoder.path;
  return fmt::format(R"((?={}\.|{}$)(.*\.)?({}))", escaped(text), model.head.path,
                     escaped(fmt::to_string(fmt::join(ends, "|"))));
}

}  // namespace

TrainableTokens read_trainable_tokens(const Json& adapter_config, const Architecture& model) {
  constexpr const char* kKey = "trainable_token_indices";
  constexpr std::int64_t kMostNewRows = 1 << 20;
  const std::string table = model.decoder().table_path();
  Json given = adapter_config.value(kKey, Json());
  if (!given.is_object()) given = {{last_part(table), given}};
  Fields lists(given, fmt::format("adapter_config.json: {}", kKey));
  TrainableTokens tokens;
  for (const auto& [name, list] : given.items()) {
    const auto ids = lists.get<std::vector<std::int32_t>>(name, {});
    if (ids.empty()) continue;
    const bool is_head = !model.gives_scores && path_ends_with(model.head.path, name);
    if (model.seq2seq || !(is_head || path_ends_with(table, name)))
      refuse("{}: the rows of {} are not supported", lists.source(), name);
    const std::set distinct(ids.begin(), ids.end());
    if (distinct.size() < ids.size() || *distinct.begin() < 0 ||
        *distinct.rbegin() > model.vocab_size() + kMostNewRows)
      refuse("{}: an id is given twice, or is out of range", lists.source());
    tokens[is_head ? model.head.path : last_part(table)] = ids;
  }
  if (const auto of_head =
          model.head.is_tied ? tokens.extract(model.head.path) : TrainableTokens::node_type();
      of_head && of_head.mapped() != tokens[last_part(table)])
    refuse("{}: a tied head cannot have other tokens than the embeddings", lists.source());
  return tokens;
}

std::optional<LoraConfig> LoraConfig::of_job(const v1::JobSpec& spec, const Architecture& model,
                                             const std::optional<std::filesystem::path>& adapter) {
  if (!adapter && !spec::uses_lora(spec)) return std::nullopt;
  const Json stored = adapter ? read_json(*adapter / "adapter_config.json") : Json::object();
  LoraConfig config = adapter ? from_peft(stored) : from_spec(spec, model);
  config.trainable_tokens = read_trainable_tokens(stored, model);
  const auto names_embeddings = [&](const std::string& name) {
    return ends_with_any(
        name, {model.decoder().text_input().tokens.path, last_part(model.decoder().table_path())});
  };
  if (model.seq2seq && std::ranges::any_of(config.modules_to_save, names_embeddings))
    refuse(
        "modules_to_save: PEFT would untie the embeddings that the encoder and the decoder share; "
        "train every weight instead");
  config.write_out_targets(model);
  if (!adapter) choose_trainable_tokens(config, model);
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
  config.is_dora = spec.use_dora();
  if (spec.has_rank_pattern())
    config.rank_pattern = checked_patterns(Json::parse(spec.rank_pattern()), "rank_pattern", true);
  if (spec.has_alpha_pattern())
    config.alpha_pattern =
        checked_patterns(Json::parse(spec.alpha_pattern()), "alpha_pattern", false);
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
  config.only_in_text |= model.vision.has_value();
  for (const std::string& name : image_modules_to_save(model, spec.freeze_vision_tower())) {
    if (!ends_with_any(name, config.modules_to_save)) config.modules_to_save.push_back(name);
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
  config.is_dora = fields.get("use_dora", false);
  config.rank_pattern = checked_patterns(fields.get("rank_pattern", Json::object()),
                                         "adapter_config.json: rank_pattern", true);
  config.alpha_pattern = checked_patterns(fields.get("alpha_pattern", Json::object()),
                                          "adapter_config.json: alpha_pattern", false);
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
  if (!target_parameters.empty()) json["target_parameters"] = target_parameters;
  if (!target_parameters.empty() || !rank_pattern.empty() || !alpha_pattern.empty())
    json.update({{"rank_pattern", rank_pattern}, {"alpha_pattern", alpha_pattern}});
  if (is_dora) json["use_dora"] = true;
  if (!trainable_tokens.empty()) json["trainable_token_indices"] = trainable_tokens;
  return json;
}

}  // namespace hone::arch
