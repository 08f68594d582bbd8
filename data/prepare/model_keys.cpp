#include "data/prepare/model_keys.h"

#include <algorithm>
#include <set>

#include "arch/modules.h"
#include "arch/trained.h"
#include "common/spec/adapters.h"
#include "common/spec/images.h"
#include "common/spec/optimizers.h"
#include "common/spec/resolve.h"

namespace hone::data {
namespace {

// Trainer passes over a name that matches nothing, and lists are often written for several
// families.
void check_projected(const v1::JobSpec& spec, const arch::Architecture& model, Reporter& reporter) {
  const std::vector<arch::Module> modules = arch::modules_of(model);
  std::vector<std::string> idle;
  for (const std::string& target : spec.optim_target_modules()) {
    const auto is_named = [&](const arch::Module& module) {
      return module.is_product() && std::ranges::any_of(module.parts, [&](const auto& part) {
               return spec::names_module(target, part.path);
             });
    };
    if (std::ranges::none_of(modules, is_named)) idle.push_back(target);
  }
  if (std::ssize(idle) == spec.optim_target_modules_size()) {
    std::set<std::string> names;
    for (const arch::Module& module : modules) {
      for (const auto& part : module.parts) {
        if (module.is_product()) names.insert(arch::last_part(part.path));
      }
    }
    refuse("optim_target_modules: {} matches none of the linear layers: {}", fmt::join(idle, ", "),
           fmt::join(names, ", "));
  }
  for (const std::string& target : idle)
    reporter.warn("optim_target_modules: '{}' matches no linear layer", target);
}

void check_image_keys(const v1::JobSpec& spec, const arch::Architecture& model) {
  if (const auto keys = spec::cambrian_keys_in(spec);
      !keys.empty() && !model.find(arch::Role::kAggregator))
    refuse("{}: only a Cambrian takes that; vision_tower_aux_list makes a language model one",
           fmt::join(keys, ", "));
  const std::vector<std::string> keys = spec::image_keys_in(spec);
  if (keys.empty() || model.vision) return;
  if (model.carries_towers)
    refuse("Hone trains {} as text, without its vision tower, so these do not apply: {}",
           model.model_type, fmt::join(keys, ", "));
  refuse("{}: that is for a model that sees images; vision_tower makes this one such a model",
         fmt::join(keys, ", "));
}

}  // namespace

void check_cutting_of_images(const v1::JobSpec& spec) {
  if (spec.truncation_mode() == "keep_end" ||
      (spec.has_packing_strategy() && spec.packing_strategy() != "bfd"))
    refuse("truncation_mode: keep_end, and any packing_strategy but bfd, would cut through images");
}

void check_keys_against_model(const v1::JobSpec& spec, const arch::Architecture& model,
                              Reporter& reporter) {
  if (spec::OptimizerChoice(spec).projects() && !spec::uses_lora(spec))
    check_projected(spec, model, reporter);
  if (model.limits_positions() && spec.max_length() > model.context)
    refuse("max_length is {}, but the model has only {} positions", spec.max_length(),
           model.context);
  if (model.stored_in_4_bits && spec::trains(spec) && !spec::uses_lora(spec))
    refuse("the model is stored in 4 bits, so training needs an adapter: set lora_r");
  if (model.stored_in_4_bits && spec.load_in_8bit())
    refuse("load_in_8bit: the model is stored in 4 bits");
  if (model.seq2seq && (spec.neftune_noise_alpha() > 0 || spec.truncation_mode() == "keep_end"))
    refuse("neftune_noise_alpha and truncation_mode: keep_end are not for a model with an encoder");
  if (model.stored_in_4_bits && spec.dtype() == "fp8")
    refuse("a model in 4 bits does not go with dtype: fp8");
  if (model.stored_in_4_bits && spec.has_use_bnb_nested_quant() &&
      spec.use_bnb_nested_quant() != model.stored_in_4_bits->nested)
    reporter.warn("use_bnb_nested_quant has no effect: the model is already in 4 bits");
  if (spec.router_aux_loss_coef() > 0 && !model.router_aux_loss_coef)
    reporter.warn(
        "router_aux_loss_coef has no effect: the model has no loss that balances experts");
  check_image_keys(spec, model);
  if (!model.seq2seq) {
    if (spec.has_max_source_length() || spec.has_max_target_length() ||
        spec.has_val_max_target_length() || spec.has_forced_bos_token())
      refuse(
          "max_source_length, max_target_length, val_max_target_length and forced_bos_token are "
          "for a model with an encoder; use max_length");
  } else if (spec.packing() || spec.eval_packing() || spec.has_chat_template() ||
             spec.has_chat_template_kwargs() || spec.has_eos_token()) {
    refuse(
        "packing, chat_template, chat_template_kwargs and eos_token are not for a model with an "
        "encoder");
  }
}

void check_method(const v1::Job& job, const arch::Architecture& model) {
  const v1::JobSpec& spec = job.spec();
  if (model.seq2seq && spec::method_of(spec) != spec::Method::kSft)
    refuse("a model with an encoder and a decoder, as {} is, takes only method: sft",
           model.model_type);
  if (!model.gives_scores && !spec.text_column_names().empty())
    refuse("text_column_names is for a classifier");
  if (job.kind() == v1::Job::CHAT && (model.gives_scores || model.seq2seq))
    refuse("the model {}, so it cannot chat; `hone predict` runs it",
           model.seq2seq ? "has an encoder" : "gives scores");
  if (!model.gives_scores || job.kind() == v1::Job::EXPORT) return;
  if (job.kind() == v1::Job::GENERATE) {
    if (!spec.has_test_file())
      refuse("the model gives scores, and cannot write text; `hone predict` runs it");
    v1::Generation settings = job.generation();
    settings.clear_source_job();
    if (settings.ByteSizeLong() > 0 || spec.has_num_beams())
      refuse("the model gives scores, so the settings of sampling and search do not apply");
  } else if (!spec::learns_scores(spec))
    refuse("the model {}, so it takes only method: classify or reward",
           model.is_causal() ? "gives scores" : "is an encoder");
}

void check_best_metric(const v1::JobSpec& spec, const DataReport& report, Problems& problems) {
  const auto [key, kind, name] = spec::best_metric(spec);
  if (kind == "loss") return;
  const auto lacks = [&](const std::string& reason) {
    problems.add("metric_for_best_model: {} is not measured, as {}", spec.metric_for_best_model(),
                 reason);
  };
  const bool is_regression = report.problem_type() == arch::kProblemTypes.front();
  if (!report.problem_type().empty() && is_regression != (kind == "mse"))
    lacks(is_regression ? "the labels are numbers" : "the labels are classes");
  const DataReport::Part& rows = find_part(report, key);
  const auto& labels = rows.labels();
  const bool lacks_a_kind =
      !labels.contains("true") || (!labels.contains("false") && kind == "rewards/margins");
  if (spec::method_of(spec) == spec::Method::kKto && !labels.empty() && lacks_a_kind)
    lacks(labels.contains("true") ? "the validation rows are all good"
                                  : "the validation rows are all bad");
  if (rows.rows() == 0) return;
  if (kind.starts_with("tool_") && rows.rows_with_calls() == 0)
    return lacks("no validation row calls a tool");
  if ((kind.starts_with("tool_") || kind == "exact_match") &&
      rows.learnt_tokens() + rows.examples() >= rows.tokens())
    lacks("every token of the validation rows is learnt, so none is an answer to a prompt");
}

void check_balance(const v1::JobSpec& spec, const DataReport::Part& rows, Reporter& reporter) {
  const auto weight_of = [&](const char* label, double weight) {
    return rows.labels().contains(label) ? weight * static_cast<double>(rows.labels().at(label))
                                         : 0;
  };
  const double good = weight_of("true", spec.desirable_weight());
  const double bad = weight_of("false", spec.undesirable_weight());
  if (good >= bad / 1.5 && good <= bad * 1.5) return;
  reporter.warn(
      "the good answers weigh {:g} in all, and the bad ones {:g}; KTO learns best when "
      "desirable_weight and undesirable_weight make those about equal",
      good, bad);
}

void check_image_parts(const v1::JobSpec& spec, const arch::Architecture& model,
                       const std::optional<arch::LoraConfig>& lora, Reporter& reporter) {
  using enum arch::Role;
  if (!lora) return;
  const std::set<arch::Role> trained = arch::trained_roles(model, spec, lora);
  const bool expands =
      model.stored_in_4_bits &&
      std::ranges::any_of(arch::modules_of(model), [&](const arch::Module& module) {
        return !arch::is_text(module.role) && module.is_product() && lora->saves(module) &&
               model.quantises(module.path());
      });
  if (spec.has_mm_projector_lr() && !trained.contains(kProjector))
    reporter.warn("mm_projector_lr has no effect: the adapter does not train the projector");
  if (spec.has_vision_tower_lr() && !trained.contains(kTower) && spec.has_adapter_name_or_path())
    reporter.warn("vision_tower_lr has no effect: the adapter does not train the tower");
  if (expands) {
    reporter.warn(
        "this base stores in 4 bits a part that the adapter trains whole, so PEFT cannot load the "
        "adapter onto it; hone export --format merged gives a model that transformers loads");
  }
}

}  // namespace hone::data
