#include "common/spec/resolve.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "common/base/hash.h"
#include "common/base/json.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/formats/model_folder.h"
#include "common/spec/adapters.h"
#include "common/spec/images.h"
#include "common/spec/keys.h"
#include "common/spec/optimizers.h"
#include "common/spec/ranks.h"
#include "common/spec/schedule.h"

namespace hone::spec {
namespace {

using v1::JobSpec;

class Resolver {
 public:
  explicit Resolver(v1::Job& job) : job_(job), spec_(*job.mutable_spec()) {}

  std::vector<std::string> run() {
    if (job_.kind() == v1::Job::KIND_UNSPECIFIED) job_.set_kind(v1::Job::TRAIN);
    if (std::cmp_greater(spec_.ByteSizeLong(), limits::kSpecBytes)) {
      refuse("the job's settings, with their chat template, may have {}",
             format_bytes(limits::kSpecBytes));
    }
    for (const Field* field : all_fields()) check_value(*field);
    if (spec_.model_name_or_path().empty()) problems_.add("model_name_or_path is missing");
    if (spec_.model_name_or_path().starts_with('/') && spec_.model_revision() != "main") {
      notices_.emplace_back("model_revision has no effect: the model is a folder");
    }

    check_hub_token();
    resolve_device();
    if (job_.kind() == v1::Job::TRAIN || job_.kind() == v1::Job::CHECK) {
      resolve_method(spec_, problems_, notices_);
      resolve_data();
      resolve_best_metric(spec_, problems_);
      resolve_adapter(spec_, problems_, notices_);
      resolve_optimizer(spec_, problems_, notices_);
      resolve_translation();
      resolve_images(spec_, problems_, notices_);
      resolve_ranks(spec_, problems_, notices_);
      resolve_reports();
      check_push();
      check_what_to_show();
    } else {
      resolve_use(job_, problems_, notices_);
    }
    check_quantisation(spec_, problems_, notices_);
    problems_.refuse_if_any();
    if (trains(spec_)) check_schedule();
    return notices_;
  }

 private:
  void check_choice(const Field& field, const std::string& text) {
    const std::vector<std::string> choices(key_of(field).choices().begin(),
                                           key_of(field).choices().end());
    if (choices.empty() || std::ranges::count(choices, text) > 0) return;
    problems_.add("{}: '{}' is not supported; the choices are {}{}", field.name(), text,
                  fmt::join(choices, ", "), suggestion(text, choices));
  }

  void check_value(const Field& field) {
    const auto& reflection = *JobSpec::GetReflection();
    const v1::Key& key = key_of(field);
    for (int index = 0; field.is_repeated() && index < reflection.FieldSize(spec_, &field);
         ++index) {
      check_choice(field, reflection.GetRepeatedString(spec_, &field, index));
    }
    if (field.is_repeated() || !reflection.HasField(spec_, &field)) return;
    if (field.cpp_type() == Field::CPPTYPE_STRING) {
      const std::string text = reflection.GetString(spec_, &field);
      if (text.empty()) {
        reflection.ClearField(&spec_, &field);
      } else if (key.json()) {
        problems_.collect([&] { parse_object(text, field.name()); });
      } else {
        check_choice(field, text);
      }
    } else if (field.cpp_type() != Field::CPPTYPE_BOOL) {
      const double number = field.cpp_type() == Field::CPPTYPE_DOUBLE
                                ? reflection.GetDouble(spec_, &field)
                                : static_cast<double>(reflection.GetInt64(spec_, &field));
      if (!std::isfinite(number)) problems_.add("{} must be finite", field.name());
      if (key.has_min() && number < key.min()) {
        problems_.add("{} must be at least {}, got {}", field.name(), key.min(), number);
      }
      if (key.has_below() && number >= key.below()) {
        problems_.add("{} must be under {}, got {}", field.name(), key.below(), number);
      }
    }
  }

  // No message may quote it.
  void check_hub_token() {
    if (spec_.hub_token() == "false") spec_.clear_hub_token();
    if (!is_one_word(spec_.hub_token()))
      problems_.add("hub_token holds a space or an odd character");
    if (spec_.hub_token().starts_with(kSecretPrefix)) {
      problems_.add("hub_token is for the Hub, and this is a token of Hone: put it in HONE_TOKEN");
    }
  }

  void resolve_device() {
    if (spec_.backend() == "pytorch") spec_.set_backend("auto");
    if (spec_.use_cpu()) {
      if (spec_.backend() != "auto" && spec_.backend() != "cpu") {
        problems_.add("use_cpu contradicts backend: {}", spec_.backend());
      }
      spec_.set_backend("cpu");
    }
    spec_.clear_use_cpu();

    static const std::map<std::string, std::string> kShortNames = {
        {"float32", "fp32"}, {"bfloat16", "bf16"}, {"float16", "fp16"}};
    if (kShortNames.contains(spec_.dtype())) spec_.set_dtype(kShortNames.at(spec_.dtype()));
    if (spec_.bf16() && spec_.fp16()) problems_.add("bf16 and fp16 cannot both be true");
    if (spec_.has_bf16() && (spec_.dtype() == "auto" || spec_.dtype() == "bf16")) {
      spec_.set_dtype("fp32");
    }
    if (spec_.has_fp16() && spec_.dtype() == "fp16") spec_.set_dtype("fp32");
    if (spec_.dtype() == "fp8" && (spec_.bf16() || spec_.fp16())) {
      notices_.emplace_back("dtype: fp8 has no effect: the keys bf16 and fp16 win over it");
    }
    if (spec_.kernels() == "plain" && !spec_.experiments().empty())
      problems_.add("experiments need kernels: tuned");
    for (const auto& [one, rival] :
         {std::pair("cudnn_attention", "flash_attention"), std::pair("wide_lora", "plain_lora")}) {
      if (tries(spec_, one) && tries(spec_, rival))
        problems_.add("experiments: choose one of {} and {}", one, rival);
    }
    if (spec_.bf16()) spec_.set_dtype("bf16");
    if (spec_.fp16()) spec_.set_dtype("fp16");
    spec_.clear_bf16();
    spec_.clear_fp16();
  }

  void resolve_data() {
    JobSpec& s = spec_;
    resolve_data_parts(s, problems_, notices_);
    if (trains(s) && s.max_steps() <= 0 && s.num_train_epochs() == 0) {
      problems_.add("num_train_epochs is 0 and max_steps is unset, so no step would run");
    }
    if (s.group_by_length()) s.set_train_sampling_strategy("group_by_length");
    if (s.group_by_modality_length()) s.set_train_sampling_strategy("group_by_modality_length");
    s.clear_group_by_length();
    s.clear_group_by_modality_length();
    if (s.warmup_steps() == 0 && s.has_warmup_ratio()) s.set_warmup_steps(s.warmup_ratio());
    s.clear_warmup_ratio();
    if (s.resume_from_checkpoint() == "false") s.clear_resume_from_checkpoint();
  }

  void resolve_translation() {
    JobSpec& s = spec_;
    if (s.has_text_column() != s.has_summary_column())
      problems_.add("give both text_column and summary_column");
    const bool measures = validates(s) || predicts(s);
    if (s.predict_with_generate() && !measures)
      notices_.emplace_back(
          "predict_with_generate has no effect: there are no validation or test rows");
    if (!s.predict_with_generate() && (s.has_num_beams() || s.has_generation_max_length())) {
      notices_.emplace_back(
          "num_beams and generation_max_length have no effect: predict_with_generate is false");
    }
    if (s.predict_with_generate() && (s.has_eval_packing() ? s.eval_packing() : s.packing()))
      problems_.add("predict_with_generate needs whole rows: set eval_packing to false");
  }

  void check_interval(const char* key, const std::string& strategy, bool is_set, double value) {
    if (strategy != "steps") {
      if (is_set && value > 0) {
        notices_.push_back(fmt::format("{} has no effect: its strategy is {}", key, strategy));
      }
    } else if (value == 0 || (value > 1 && value != std::trunc(value))) {
      problems_.add("{} must be a whole number or a share under 1, got {}", key, value);
    }
  }

  void resolve_reports() {
    JobSpec& s = spec_;
    if (!validates(s)) {
      s.set_eval_strategy("no");
      s.set_eval_on_start(false);
    }
    if (!s.has_eval_strategy()) s.set_eval_strategy(s.has_eval_steps() ? "steps" : "epoch");
    if (s.eval_strategy() == "steps" && s.eval_steps() == 0) s.set_eval_steps(s.logging_steps());
    if (!s.has_eval_on_start()) s.set_eval_on_start(s.eval_strategy() != "no");
    if (s.save_strategy() == "steps" && s.save_steps() == 0) s.set_save_strategy("no");

    std::set<std::string> others(s.report_to().begin(), s.report_to().end());
    for (const char* known : {"tensorboard", "mlflow", "wandb", "all", "none"}) others.erase(known);
    if (!others.empty()) {
      notices_.push_back(fmt::format(
          "report_to has no effect for {}: Hone reports to the job's log, trainer_state.json, "
          "Prometheus, TensorBoard, MLflow and Weights & Biases",
          fmt::join(others, ", ")));
    }
    if (s.profile() && !trains(s))
      notices_.emplace_back("profile has no effect: nothing is trained");
    if (s.has_logging_dir() && !reports_to(s, "tensorboard")) {
      notices_.emplace_back("logging_dir has no effect: report_to does not name tensorboard");
    }
    check_interval("logging_steps", s.logging_strategy(), s.has_logging_steps(), s.logging_steps());
    check_interval("eval_steps", s.eval_strategy(), s.has_eval_steps(), s.eval_steps());
    check_interval("save_steps", s.save_strategy(), s.has_save_steps(), s.save_steps());
    if (s.has_early_stopping_threshold() && !s.has_early_stopping_patience()) {
      notices_.emplace_back(
          "early_stopping_threshold has no effect: early_stopping_patience is unset");
    }
    const bool on_plateau = s.lr_scheduler_type() == "reduce_lr_on_plateau";
    if (s.eval_strategy() == "no" && (tracks_best(s) || on_plateau)) {
      problems_.add(
          "load_best_model_at_end, early stopping, `save_strategy: best` and reduce_lr_on_plateau "
          "need evaluations: give a validation_file and an eval_strategy");
    }
  }

  void check_push() {
    const JobSpec& s = spec_;
    if (s.has_hub_model_id() && !is_repository_id(s.hub_model_id()))
      problems_.add("hub_model_id: '{}' is neither NAME nor OWNER/NAME", s.hub_model_id());
    if (s.push_to_hub() && !trains(s)) problems_.add("push_to_hub needs rows to train on");
    if (s.push_to_hub() && !s.has_hub_model_id() && !s.has_output_dir())
      problems_.add("push_to_hub needs a hub_model_id");
  }

  void check_what_to_show() {
    constexpr int kMostShown = 100;
    const v1::Check& asked = job_.check();
    if (asked.show() < 0 || asked.show() > kMostShown)
      problems_.add("show must be from 0 to {}", kMostShown);
    if (asked.show() > 0 && !trains(spec_)) problems_.add("show needs rows to train on");
    if (asked.device_memory_bytes() < 0) problems_.add("a device's memory cannot be negative");
  }

  void check_schedule() {
    // The number of steps is not known yet, and no setting's validity depends on it.
    const Schedule schedule(spec_, /*total_steps=*/1);
    // A schedule-free optimizer warms up by itself.
    if (spec_.warmup_steps() > 0 && !schedule.warms_up() &&
        !(OptimizerChoice(spec_).kind().id == "schedule_free_adamw" && spec_.warmup_steps() >= 1)) {
      notices_.push_back(fmt::format("warmup_steps has no effect: the {} schedule has no warm-up",
                                     spec_.lr_scheduler_type()));
    }
  }

  v1::Job& job_;
  JobSpec& spec_;
  Problems problems_;
  std::vector<std::string> notices_;
};

}  // namespace

std::vector<std::string> resolve(v1::Job& job) { return Resolver(job).run(); }

bool tracks_best(const JobSpec& spec) {
  return spec.load_best_model_at_end() || spec.has_early_stopping_patience() ||
         spec.save_strategy() == "best" ||
         (spec.has_metric_for_best_model() && spec.eval_strategy() != "no");
}

bool reports_to(const JobSpec& spec, const std::string& tracker) {
  return std::ranges::any_of(spec.report_to(), [&](const std::string& name) {
    return name == tracker || (name == "all" && tracker == "tensorboard");
  });
}

bool tries(const JobSpec& spec, const std::string& experiment) {
  return std::ranges::count(spec.experiments(), experiment) > 0;
}

std::vector<std::pair<std::string, std::string>> named_models(const JobSpec& spec) {
  std::vector<std::pair<std::string, std::string>> named;
  for (const char* key : kModelKeys) {
    const std::string name = JobSpec::GetReflection()->GetString(spec, find_field(key));
    if (!name.empty()) named.emplace_back(key, name);
  }
  for (std::size_t number = 0; const std::string& name : spec.vision_tower_aux_list())
    named.emplace_back(tower_key(number++), name);
  return named;
}

void rename_model(JobSpec& spec, const std::string& key, const std::string& name) {
  for (int number = 0; number < spec.vision_tower_aux_list_size(); ++number) {
    if (key == tower_key(number)) return spec.set_vision_tower_aux_list(number, name);
  }
  JobSpec::GetReflection()->SetString(&spec, find_field(key), name);
}

std::string key_of_input(const std::string& path) {
  const std::string towers = fmt::format("{}/", kTowersKey);
  return path.substr(0, path.find('/', path.starts_with(towers) ? towers.size() : 0));
}

bool has_input(const v1::Job& job, const std::string& key) {
  return std::any_of(job.inputs().begin(), job.inputs().end(),
                     [&](const v1::File& file) { return file.path().starts_with(key + "/"); });
}

std::int64_t steps_of(double value, std::int64_t total_steps) {
  return static_cast<std::int64_t>(value < 1 ? std::ceil(value * static_cast<double>(total_steps))
                                             : std::min(value, 1e18));
}

}  // namespace hone::spec
