#include "worker/train/report/model_card.h"

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "common/base/text.h"
#include "common/spec/adapters.h"
#include "common/spec/keys.h"
#include "common/spec/reference.h"
#include "common/spec/resolve.h"
#include "hone/build_settings.h"

namespace hone::train {
namespace {

// A user's text, which must not be taken for markup.
std::string cell(const std::string& text) {
  return absl::StrReplaceAll(without_controls(text, "\n"), {{"\\", "\\\\"},
                                                            {"|", "\\|"},
                                                            {"`", "\\`"},
                                                            {"*", "\\*"},
                                                            {"[", "\\["},
                                                            {"<", "&lt;"},
                                                            {"&", "&amp;"},
                                                            {"\n", " "}});
}

// A card is made to be published, and a whole path tells of the user's machine.
std::string without_folders(const std::string& paths) {
  std::vector<std::string> names = absl::StrSplit(paths, '\n');
  for (std::string& name : names) {
    if (name.starts_with('/') || name.starts_with('~'))
      name = (fs::path(name) / "").parent_path().filename();
  }
  return fmt::to_string(fmt::join(names, "\n"));
}

// In every text of a JSON value.
Json without_folders_in(Json value) {
  if (value.is_string()) return without_folders(value.get<std::string>());
  if (!value.is_structured()) return value;
  for (Json& inner : value) inner = without_folders_in(inner);
  return value;
}

v1::JobSpec without_folders(v1::JobSpec spec) {
  if (spec.has_datasets())
    spec.set_datasets(without_folders_in(Json::parse(spec.datasets())).dump());
  if (spec.has_validation_sets())
    spec.set_validation_sets(without_folders_in(Json::parse(spec.validation_sets())).dump());
  for (const auto& [key, name] : spec::named_models(spec))
    spec::rename_model(spec, key, without_folders(name));
  for (const char* key : {spec::kImagesKey, spec::kResumeKey, spec::kTrainKey, spec::kValidationKey,
                          spec::kTestKey, spec::kDatasetKey, "output_dir", "logging_dir"}) {
    const spec::Field* field = spec::find_field(key);
    const auto& reflection = *v1::JobSpec::GetReflection();
    if (spec::is_set(spec, *field))
      reflection.SetString(&spec, field, without_folders(reflection.GetString(spec, field)));
  }
  // It may hold a path, or a secret.
  if (spec.has_reward_command()) spec.set_reward_command("PROGRAM");
  return spec;
}

// The data sets on the Hub, with their commits.
std::map<std::string, std::string> hub_datasets(const v1::Job& job) {
  std::map<std::string, std::string> found;
  const v1::Summary& summary = job.summary();
  if (!summary.dataset_commit().empty())
    found[job.spec().dataset_name()] = summary.dataset_commit();
  for (const spec::Source& source : spec::data_sources(job.spec())) {
    if (summary.dataset_commits().contains(source.key))
      found[source.path] = summary.dataset_commits().at(source.key);
  }
  return found;
}

std::string header(const v1::Job& job) {
  const v1::JobSpec& spec = job.spec();
  const bool is_adapter = spec::uses_lora(spec);
  const char* use = spec::learns_scores(spec)             ? "text-classification"
                    : job.summary().longest_source() == 0 ? "text-generation"
                    : spec.has_target_lang()              ? "translation"
                    : spec.has_summary_column()           ? "summarization"
                                                          : "text-generation";
  std::string text = fmt::format("library_name: {}\npipeline_tag: {}\ntags: [hone]\n",
                                 is_adapter ? "peft" : "transformers", use);
  // The Hub refuses a card that names a folder here.
  if (!job.summary().model_commit().empty()) {
    text +=
        fmt::format("base_model: {}\nbase_model_relation: {}\n",
                    Json(spec.model_name_or_path()).dump(), is_adapter ? "adapter" : "finetune");
  }
  std::vector<std::string> datasets;
  for (const auto& [name, commit] : hub_datasets(job)) datasets.push_back(Json(name).dump());
  if (!datasets.empty()) text += fmt::format("datasets: [{}]\n", fmt::join(datasets, ", "));
  return fmt::format("---\n{}---\n", text);
}

std::string origin(const ModelCard& card) {
  const v1::JobSpec& spec = card.job.spec();
  const v1::Summary& summary = card.job.summary();
  std::string text = "| Made from | |\n|---|---|\n";
  const auto add = [&](const char* what, const std::string& name, const std::string& commit) {
    if (name.empty()) return;
    text += fmt::format("| {} | {}{} |\n", what, cell(without_folders(name)),
                        commit.empty() ? "" : fmt::format(", revision `{}`", commit));
  };
  add("Base model", spec.model_name_or_path(), summary.model_commit());
  add("Fingerprint of its weights", card.base_fingerprint, "");
  add("Earlier adapter", spec.adapter_name_or_path(), summary.adapter_commit());
  const auto commit_of = [&](const char* key) {
    return summary.frozen_model_commits().contains(key) ? summary.frozen_model_commits().at(key)
                                                        : "";
  };
  add("Teacher", spec.teacher_model_name_or_path(), commit_of(spec::kTeacherKey));
  add("Reward model", spec.reward_model_name_or_path(), commit_of(spec::kRewardModelKey));
  if (summary.dataset_commit().empty()) add("Data set", spec.dataset_name(), "");
  for (const auto& [name, commit] : hub_datasets(card.job)) add("Data set", name, commit);
  return text;
}

std::string lineage(const v1::Job& job) {
  if (job.lineage().empty()) return "";
  std::string text =
      "\n## Lineage\n\nIt began from these jobs, the latest first.\n\n"
      "| Job | Name | As | Method | Steps | Its model | Its data "
      "|\n|---|---|---|---|---|---|---|\n";
  for (const v1::Job::Ancestor& one : job.lineage()) {
    const std::string data = without_folders(fmt::to_string(fmt::join(one.data(), "\n")));
    text += fmt::format("| `{}` | {} | `{}` | `{}` | {} | {} | {} |\n", one.reference(),
                        cell(one.run_name()), one.key(), one.method(), one.steps(),
                        cell(without_folders(one.model())),
                        cell(absl::StrReplaceAll(data, {{"\n", ", "}})));
  }
  return text;
}

bool ends_in(const std::string& name, const char* end) { return name.ends_with(end); }

std::string metrics(const ModelCard& card) {
  std::string text = "| Metric | Before | After |\n|---|---|---|\n";
  std::vector<std::string> losses;
  Metrics before;
  for (const Json& entry : card.history.entries()) {
    const auto has = [&](const char* name) {
      return entry.contains(name) && entry[name].is_number();
    };
    const std::int64_t step = entry["step"];
    if (has("loss"))
      losses.push_back(fmt::format("{:.4f} (step {})", entry["loss"].get<double>(), step));
    for (const auto& [name, value] : entry.items()) {
      if (value.is_number() && step == 0) before[name] = value;
    }
  }
  for (const auto& [name, after] : card.measured) {
    constexpr std::array kShown = {"_loss", "_bleu",       "_chrf",    "_accuracy", "_f1",
                                   "_mse",  "/accuracies", "/margins", "_match"};
    if (std::ranges::none_of(kShown, std::bind_front(ends_in, name))) continue;
    text += fmt::format(
        "| `{}` | {} | {:.4f} |\n", name,
        before.contains(name) ? fmt::format("{:.4f}", before.at(name)) : "not measured", after);
  }
  if (!losses.empty())
    text += fmt::format("| `loss`, as first and last logged | {} | {} |\n", losses.front(),
                        losses.back());
  const Json& summary = card.history.entries().back();
  return text + fmt::format("| `train_loss`, the mean of {} | | {:.4f} |\n",
                            counted(summary["step"], "step"), summary["train_loss"].get<double>());
}

std::string data_used(const data::DataReport& report) {
  std::string counts =
      "| Part | Shape | Rows | Examples | Tokens | Learnt |\n|---|---|---|---|---|---|\n";
  std::string hashes = "| Part | File | SHA-256 |\n|---|---|---|\n";
  for (const data::DataReport::Part& part : report.parts()) {
    counts +=
        fmt::format("| `{}` | {} | {} | {} | {} | {} |\n", part.key(), data::describe_shapes(part),
                    part.rows(), part.examples(), part.tokens(), part.learnt_tokens());
    for (const data::DataReport::File& file : part.files()) {
      hashes += fmt::format("| `{}` | {} | `{}` |\n", part.key(),
                            cell(without_folders(file.name())), file.sha256());
    }
  }
  const std::string skipped =
      report.bad_row_count() > 0
          ? fmt::format(" Training skipped {}.", counted(report.bad_row_count(), "bad row"))
          : "";
  return fmt::format("An example has at most {} tokens.{}\n\n{}\n{}", report.max_length(), skipped,
                     counts, hashes);
}

std::string settings(const v1::JobSpec& spec) {
  std::string given;
  std::string defaults;
  for (const spec::Field* field : spec::all_fields()) {
    if (spec::is_set(spec, *field)) {
      given += spec::yaml_line(spec, *field);
    } else if (field->has_default_value()) {
      defaults += spec::yaml_line(spec, *field);
    }
  }
  return fmt::format(
      "As resolved, in the form of a job file:\n\n```yaml\n{}```\n\n"
      "<details><summary>The other keys had their "
      "defaults</summary>\n\n```yaml\n{}```\n\n</details>\n",
      given, defaults);
}

}  // namespace

void ModelCard::write(const fs::path& folder) const {
  const v1::JobSpec& spec = job.spec();
  const std::string title =
      spec.has_run_name()
          ? spec.run_name()
          : fs::path(spec.model_name_or_path()).filename().string() + ", fine-tuned";
  write_file(folder / "README.md",
             fmt::format("{}\n# {}\n\nHone {} trained {} in {}.\n\n{}\n## Metrics\n\n{}\n## "
                         "Data\n\n{}\n## Settings\n\n{}",
                         header(job), cell(title), HONE_VERSION,
                         spec::uses_lora(spec) ? "this LoRA adapter" : "every weight of this model",
                         precision, origin(*this) + lineage(job), metrics(*this), data_used(rows),
                         settings(without_folders(spec))));
}

}  // namespace hone::train
