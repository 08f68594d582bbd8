#include "data/prepare/pinned_inputs.h"

#include "arch/trained.h"
#include "common/base/hash.h"
#include "common/base/json.h"
#include "common/formats/model_folder.h"
#include "common/spec/adapters.h"
#include "common/spec/optimizers.h"
#include "common/spec/resolve.h"
#include "data/images/pack.h"
#include "data/images/processor.h"
#include "data/prepare/report.h"

namespace hone::data {
namespace {

constexpr const char* kTrainingTokens = "training tokens";
constexpr const char* kValidationTokens = "validation tokens";

// Format 2 pins the tokens, and not the rows. No correction changes rows of token ids, or changes
// the number of examples without splitting a chat.
bool may_have_same_rows(const DataReport& report, const ResumeState& ours,
                        const ResumeState& saved) {
  const DataReport::Part& rows = find_part(report, spec::kTrainKey);
  const auto examples = saved.pinned().find(kExamplesAnEpoch);
  const bool are_as_many =
      examples == saved.pinned().end() || examples->second == ours.pinned().at(kExamplesAnEpoch);
  return !rows.shapes().contains("token ids") && (are_as_many || rows.split().count() > 0);
}

}  // namespace

ResumeState pin_inputs(const Task& task, const fs::path& prepared, const arch::Architecture& model,
                       const std::optional<arch::LoraConfig>& lora) {
  const v1::JobSpec& spec = task.job().spec();
  const DataReport report = read_report(prepared);
  const auto tokens_of = [&](const std::string& key) {
    const std::string& hash = find_part(report, key).tokens_sha256();
    return hash.empty() ? "none" : hash;
  };
  ResumeState state;
  state.set_source_sha256(report.source_sha256());
  state.set_defaults_edition(task.job().summary().defaults_edition());
  auto& pinned = *state.mutable_pinned();
  pinned[kTrainingTokens] = tokens_of(spec::kTrainKey);
  pinned[kValidationTokens] = tokens_of(spec::kValidationKey);
  for (const spec::DataPart& part : spec::validation_parts(spec)) {
    if (part.key != spec::kValidationKey)
      pinned[kValidationTokens] =
          sha256(pinned[kValidationTokens] + part.key + tokens_of(part.key));
  }
  pinned[kExamplesAStep] = std::to_string(task.job().summary().examples_per_step());
  pinned[kExamplesAnEpoch] = std::to_string(task.job().summary().train_examples());
  pinned["train_sampling_strategy"] = spec.train_sampling_strategy();
  pinned["method"] = spec.method();
  pinned["seed"] = std::to_string(spec.seed());
  pinned["data_seed"] = std::to_string(spec::data_seed(spec));
  pinned["LoRA scale"] = lora ? fmt::to_string(lora->scale()) : "none";
  if (lora)
    pinned["LoRA's patterns and tokens"] =
        sha256(Json{lora->rank_pattern, lora->alpha_pattern, lora->is_dora, lora->trainable_tokens}
                   .dump());
  pinned["8-bit weights"] = spec.load_in_8bit() ? "int8" : "none";
  pinned["optimizer"] = spec::OptimizerChoice(spec).kind().id;
  pinned["4-bit weights"] = !spec.load_in_4bit()          ? "none"
                            : spec.use_bnb_nested_quant() ? "nested nf4"
                                                          : "nf4";
  pinned["model's config"] = config_fingerprint(model_description(task));
  if (spec::method_of(spec) == spec::Method::kGrpo) {
    const spec::Rounds rounds = spec::rounds_of(spec);
    pinned["answers a prompt"] = std::to_string(rounds.answers_per_prompt);
    pinned["steps on a batch of answers"] =
        fmt::format("{} by {}", rounds.slices, rounds.iterations);
    // The answers that a checkpoint keeps have the reference's scores only then.
    if (rounds.steps() > 1)
      pinned["use of a reference"] = spec.beta() > 0 ? "beta above 0" : "beta 0";
  }
  if (!model.vision) return state;

  const fs::path images = images_path(prepared);
  pinned["images"] = fs::exists(images) ? sha256_of_file(images) : "none";
  pinned["image processor"] = sha256(read_image_settings(text_files_path(prepared)).dump());
  const std::set<arch::Role> trained = arch::trained_roles(model, spec, lora);
  pinned["trained parts"] =
      fmt::format("{}{}projector", trained.contains(arch::Role::kDecoder) ? "text, " : "",
                  trained.contains(arch::Role::kTower) ? "tower, " : "");
  return state;
}

std::optional<std::string> check_pins(const Task& task, const fs::path& prepared,
                                      const ResumeState& ours, const ResumeState& saved) {
  std::map<std::string, std::string> changed;
  for (const auto& [name, value] : ours.pinned()) {
    // An earlier format pinned less.
    const auto theirs = saved.pinned().find(name);
    if (theirs != saved.pinned().end() && theirs->second != value) changed[name] = theirs->second;
  }
  const bool is_known = task.resumes_itself() || !saved.source_sha256().empty();
  const bool has_same_rows =
      is_known ? task.resumes_itself() || saved.source_sha256() == ours.source_sha256()
               : may_have_same_rows(read_report(prepared), ours, saved);
  const bool is_retokenised =
      has_same_rows && changed.erase(kTrainingTokens) + changed.erase(kValidationTokens) > 0;
  if (is_retokenised) changed.erase(kExamplesAnEpoch);

  Problems problems;
  for (const auto& [name, theirs] : changed) {
    const std::string& value = ours.pinned().at(name);
    problems.add("the checkpoint and this job differ in their {}{}", name,
                 is_sha256(theirs) && is_sha256(value)
                     ? ""
                     : fmt::format(": {:.24} and {:.24}", theirs, value));
  }
  problems.refuse_if_any(
      fmt::format("A resume goes on with the same job. To start a new one from these weights, give "
                  "the checkpoint as {}.",
                  spec::uses_lora(task.job().spec()) ? spec::kAdapterKey : spec::kModelKey));
  if (const std::int64_t total = task.job().summary().total_steps(); saved.step() > total)
    refuse("the checkpoint is at step {}, and this job has only {}", saved.step(), total);
  if (!is_retokenised) return std::nullopt;
  return fmt::format(
      "{} now give other tokens than when the checkpoint was saved; the job goes on with the "
      "corrected tokens",
      is_known ? "the same rows" : "the rows, which a checkpoint of this format does not record,");
}

}  // namespace hone::data
