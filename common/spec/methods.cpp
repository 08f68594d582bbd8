#include "common/spec/methods.h"

#include <absl/strings/strip.h>

#include <algorithm>

#include "common/base/text.h"
#include "common/spec/keys.h"
#include "common/spec/reference.h"
#include "common/spec/resolve.h"

namespace hone::spec {
namespace {

using Names = std::vector<std::string>;

struct MethodRules {
  Method method;
  std::string name;
  // Those that not every method has.
  Names keys;
  // The first is the default.
  Names loss_types;
  // Beside the loss.
  Names metrics;
  std::optional<double> learning_rate;
  std::optional<double> beta;
  std::int64_t max_length = 1024;
  bool disables_dropout = true;
};

Names with_sampling_keys(Names keys) {
  keys.insert(keys.end(), {"beta", "dataset_text_field", "max_completion_length", "temperature",
                           "top_k", "top_p", "min_p", "repetition_penalty", "shuffle_dataset",
                           "log_completions", "num_completions_to_print"});
  return keys;
}

const std::vector<MethodRules>& all_methods() {
  static const std::vector<MethodRules> kMethods = {
      {.method = Method::kSft,
       .name = "sft",
       .keys = {"packing", "eval_packing", "block_size", "assistant_only_loss",
                "completion_only_loss", "dataset_text_field", "label_smoothing_factor",
                "predict_with_generate", "source_lang", "target_lang", "source_prefix",
                "text_column", "summary_column", "vision_tower", "packing_strategy",
                "truncation_mode", "neftune_noise_alpha"},
       .loss_types = {"nll", "chunked_nll"},
       .metrics = {"mean_token_accuracy", "exact_match", "tool_call_accuracy", "tool_name_accuracy",
                   "bleu", "chrf"},
       .max_length = INT64_MAX,
       .disables_dropout = false},
      {.method = Method::kDpo,
       .name = "dpo",
       .keys = {"beta", "loss_weights", "label_smoothing", "precompute_ref_log_probs",
                "truncation_mode"},
       .loss_types = {"sigmoid", "hinge", "ipo", "robust", "sigmoid_norm", "sft", "apo_zero",
                      "apo_down", "bco_pair", "nca_pair", "sppo_hard"},
       .metrics = {"rewards/accuracies", "rewards/margins", "rewards/chosen", "logps/chosen",
                   "mean_token_accuracy"},
       .learning_rate = 1e-6},
      {.method = Method::kKto,
       .name = "kto",
       .keys = {"beta", "desirable_weight", "undesirable_weight", "precompute_ref_log_probs"},
       .loss_types = {"kto", "apo_zero_unpaired"},
       .metrics = {"rewards/margins", "rewards/chosen", "logps/chosen"},
       .learning_rate = 1e-6},
      {.method = Method::kReward,
       .name = "reward",
       .keys = {"center_rewards_coefficient"},
       .metrics = {"accuracy", "margin"},
       .learning_rate = 1e-4},
      {.method = Method::kClassify,
       .name = "classify",
       .keys = {"text_column_names", "text_column_delimiter", "label_column_name", "do_regression",
                "dataset_text_field", "label_smoothing_factor", "neftune_noise_alpha"},
       .metrics = {"accuracy", "f1", "mse"},
       .max_length = 128,
       .disables_dropout = false},
      {.method = Method::kGrpo,
       .name = "grpo",
       .keys = with_sampling_keys(
           {"num_generations", "num_generations_eval", "num_iterations", "steps_per_generation",
            "generation_batch_size", "epsilon", "epsilon_high", "delta",
            "importance_sampling_level", "scale_rewards", "mask_truncated_completions",
            "use_bias_correction_kl", "graders", "reward_model_name_or_path", "reward_command",
            "reward_funcs", "reward_weights", "reward_timeout_seconds"}),
       .loss_types = {"dapo", "grpo", "dr_grpo", "bnpo", "cispo"},
       .metrics = {"reward", "reward_std", "completions/mean_length", "entropy"},
       .learning_rate = 1e-6,
       .beta = 0,
       .max_length = INT64_MAX},
      {.method = Method::kDistill,
       .name = "distill",
       .keys = with_sampling_keys({"teacher_model_name_or_path", "teacher_model_revision", "lmbda",
                                   "assistant_only_loss", "completion_only_loss"}),
       .metrics = {"entropy"},
       .learning_rate = 1e-6,
       .beta = 1,
       .max_length = INT64_MAX}};
  return kMethods;
}

// An unknown name has been refused with the key's choices.
const MethodRules& rules_of(const v1::JobSpec& spec) {
  const auto found = std::ranges::find(all_methods(), spec.method(), &MethodRules::name);
  return found == all_methods().end() ? all_methods().front() : *found;
}

bool lists(const Names& names, const std::string& name) {
  return std::ranges::count(names, name) > 0;
}

// Files of settings often spell out every default.
bool asks_for_something(const v1::JobSpec& spec, const Field& field) {
  return is_set(spec, field) &&
         (!field.has_default_value() || yaml_line(spec, field) != yaml_line({}, field));
}

void check_keys(const v1::JobSpec& spec, Problems& problems) {
  for (const Field* field : all_fields()) {
    Names takers;
    for (const MethodRules& rules : all_methods()) {
      if (lists(rules.keys, field->name())) takers.push_back(rules.name);
    }
    // The default of `beta` in a job without a method is still a sign of what was meant.
    const bool is_meant =
        spec.has_method() ? asks_for_something(spec, *field) : is_set(spec, *field);
    if (!takers.empty() && !lists(takers, rules_of(spec).name) && is_meant)
      problems.add("{} is for method: {}, and this job's is {}", field->name(),
                   fmt::join(takers, " or "), spec.method());
  }
}

void check_loss_types(const v1::JobSpec& spec, Problems& problems, Names& notices) {
  const MethodRules& own = rules_of(spec);
  for (const std::string& type : spec.loss_type()) {
    if (lists(own.loss_types, type)) continue;
    const auto other = std::ranges::find_if(
        all_methods(), [&](const MethodRules& rules) { return lists(rules.loss_types, type); });
    if (other != all_methods().end()) {
      problems.add("loss_type: {} is for method: {}, and this job's is {}", type, other->name,
                   own.name);
    } else {
      problems.add("loss_type: '{}' is not supported; method: {} has {}{}", type, own.name,
                   own.loss_types.empty() ? "only one loss"
                                          : fmt::to_string(fmt::join(own.loss_types, ", ")),
                   suggestion(type, own.loss_types));
    }
  }
  if (own.method != Method::kDpo) {
    if (spec.loss_type_size() > 1) problems.add("only method: dpo takes several of loss_type");
    return;
  }
  const int types = std::max(spec.loss_type_size(), 1);
  if (!spec.loss_weights().empty() && spec.loss_weights_size() != types)
    problems.add("loss_weights has {}, and loss_type has {}",
                 counted(spec.loss_weights_size(), "value"), types);
  problems.collect([&] { numbers_in(spec.loss_weights(), "loss_weights"); });
  if (spec.label_smoothing() > 0 && std::ranges::count(spec.loss_type(), "robust") == 0)
    notices.emplace_back("label_smoothing has no effect: as in TRL, it needs loss_type: robust");
}

}  // namespace

void resolve_best_metric(v1::JobSpec& spec, Problems& problems) {
  const MethodRules& own = rules_of(spec);
  const std::string name = best_metric(spec).kind;
  if (name == "loss") return;
  if (!lists(own.metrics, name)) {
    return problems.add(
        "metric_for_best_model: '{}' is not supported; the choices for method: {} are loss, {}{}",
        spec.metric_for_best_model(), own.name, fmt::join(own.metrics, ", "),
        suggestion(name, own.metrics));
  }
  if (!spec.has_greater_is_better()) spec.set_greater_is_better(name != "mse");
  if ((name == "bleu" || name == "chrf") && !spec.predict_with_generate())
    problems.add("metric_for_best_model: {} needs predict_with_generate",
                 spec.metric_for_best_model());
}

void resolve_method(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices) {
  const MethodRules& own = rules_of(spec);
  const bool may_sample = own.method == Method::kGrpo || own.method == Method::kDistill;
  // To TRL's other trainers it asks for one more shuffle.
  if (!may_sample && !spec.shuffle_dataset()) spec.clear_shuffle_dataset();
  check_keys(spec, problems);
  if (own.beta && !spec.has_beta()) spec.set_beta(*own.beta);
  if (!own.beta && lists(own.keys, "beta") && spec.beta() == 0)
    problems.add("beta must be above 0 for method: {}", own.name);
  if (may_sample) resolve_rollouts(spec, problems, notices);
  check_loss_types(spec, problems, notices);
  if (spec.neftune_noise_alpha() > 0 && spec.disable_dropout())
    problems.add("neftune_noise_alpha contradicts disable_dropout, which turns off all noise");
  if (own.learning_rate && !spec.has_learning_rate()) spec.set_learning_rate(*own.learning_rate);
  if (own.method == Method::kClassify &&
      (spec.has_chat_template() || spec.has_chat_template_kwargs() || spec.has_eos_token()))
    problems.add(
        "chat_template, chat_template_kwargs and eos_token are not for method: classify, which "
        "reads plain text");
  if (spec.has_text_column_delimiter() && spec.text_column_names_size() < 2)
    notices.emplace_back(
        "text_column_delimiter has no effect: text_column_names does not name several");
  if (spec.has_dataset_text_field() && !spec.text_column_names().empty())
    problems.add("give either dataset_text_field or text_column_names");
  if (spec.lora_dropout() > 0 && own.disables_dropout && !spec.has_disable_dropout())
    notices.push_back(
        fmt::format("lora_dropout has no effect: method: {} turns dropout off unless "
                    "disable_dropout is false",
                    own.name));
}

Method method_of(const v1::JobSpec& spec) { return rules_of(spec).method; }

bool takes_pairs(const v1::JobSpec& spec) {
  return method_of(spec) == Method::kDpo || method_of(spec) == Method::kReward;
}

bool learns_scores(const v1::JobSpec& spec) {
  return method_of(spec) == Method::kReward || method_of(spec) == Method::kClassify;
}

bool samples_answers(const v1::JobSpec& spec) {
  return method_of(spec) == Method::kGrpo ||
         (method_of(spec) == Method::kDistill && spec.lmbda() > 0);
}

bool reads_prompts(const v1::JobSpec& spec) { return samples_answers(spec) && spec.lmbda() == 1; }

bool generates(const v1::JobSpec& spec) {
  return samples_answers(spec) || spec.predict_with_generate() ||
         !(trains(spec) || validates(spec));
}

bool applies_dropout(const v1::JobSpec& spec) {
  return trains(spec) &&
         !(spec.has_disable_dropout() ? spec.disable_dropout() : rules_of(spec).disables_dropout);
}

std::int64_t usual_max_length(const v1::JobSpec& spec) {
  constexpr std::int64_t kPackedLength = 1024;
  return spec.packing() || spec.eval_packing() ? kPackedLength : rules_of(spec).max_length;
}

const std::vector<std::string>& main_metrics(const v1::JobSpec& spec) {
  return rules_of(spec).metrics;
}

// Without the name of a set, it is that of the first validation rows.
BestMetric best_metric(const v1::JobSpec& spec) {
  const bool is_reward = !spec.has_metric_for_best_model() && method_of(spec) == Method::kGrpo;
  const std::string kind(is_reward ? "reward"
                                   : absl::StripPrefix(spec.metric_for_best_model(), "eval_"));
  const std::vector<DataPart> parts = validation_parts(spec);
  const std::string name = "eval_" + kind;
  for (const DataPart& part : parts) {
    const std::string rest(absl::StripPrefix(name, part.prefix));
    if (rest == "loss" || lists(main_metrics(spec), rest)) return {part.key, rest, name};
  }
  if (parts.empty()) return {kValidationKey, kind, name};
  return {parts.front().key, kind, parts.front().prefix + kind};
}

std::vector<std::pair<std::string, double>> loss_terms(const v1::JobSpec& spec) {
  std::vector<std::pair<std::string, double>> terms;
  for (const std::string& type : spec.loss_type()) terms.emplace_back(type, 1);
  if (terms.empty()) terms.emplace_back(rules_of(spec).loss_types.at(0), 1);
  for (auto term = terms.begin();
       const double weight : numbers_in(spec.loss_weights(), "loss_weights"))
    term++->second = weight;
  return terms;
}

}  // namespace hone::spec
