#include "client/local_inputs.h"

#include <absl/strings/str_split.h>

#include <set>

#include "client/local_images.h"
#include "common/base/text.h"
#include "common/formats/data_format.h"
#include "common/formats/model_folder.h"
#include "common/hub/repository.h"
#include "common/spec/keys.h"
#include "common/spec/resolve.h"
#include "data/files/records.h"

namespace hone::client {
namespace {

// A shell does not expand `~` in a job file, or after `=`.
fs::path local_path(const std::string& typed) { return expand_home(typed).lexically_normal(); }

bool is_folder(const std::string& typed) {
  std::error_code not_there;
  return fs::is_directory(local_path(typed), not_there);
}

// A comma separates paths, except in the name of something that exists.
std::vector<std::string> listed_paths(const std::string& text) {
  std::vector<std::string> paths;
  for (const std::string& line :
       std::vector<std::string>(absl::StrSplit(text, '\n', absl::SkipEmpty()))) {
    if (std::error_code not_there; fs::exists(local_path(line), not_there)) {
      paths.push_back(line);
      continue;
    }
    for (const auto piece : absl::StrSplit(line, ',', absl::SkipWhitespace())) {
      paths.emplace_back(absl::StripAsciiWhitespace(piece));
    }
  }
  return paths;
}

std::vector<std::string> rows_in(const std::string& key, const std::string& folder) {
  std::vector<std::string> names = list_files(local_path(folder));
  std::erase_if(names, std::not_fn(holds_rows));
  if (names.empty()) refuse("{}: {} holds no file of {}", key, folder, kDataFormats);
  return names;
}

// Replaces the path of a JSON file by its text.
void read_settings(const char* key, std::string& value) {
  if (value.empty() || stripped(value).starts_with('{')) return;
  if (std::error_code not_there; !fs::is_regular_file(local_path(value), not_there))
    refuse("{}: there is no file {}", key, value);
  value = data::read_text(local_path(value));
}

fs::path folder_with_adapter_config(const v1::JobSpec& spec) {
  const std::string& name = spec.adapter_name_or_path();
  if (is_folder(name) || !is_repository_id(name)) return local_path(name);
  hub::Settings settings = hub::Settings::from_environment();
  if (spec.has_hub_token()) settings.token = spec.hub_token();
  const hub::Repository repository(settings, hub::Kind::kModel, name, "main", {});
  repository.fetch({"adapter_config.json"});
  return repository.folder();
}

// An adapter names its base, and a model's folder may hold an adapter too.
void pair_adapter_with_base(v1::JobSpec& spec, v1::Job::Kind kind) {
  const std::string model = spec.model_name_or_path();
  if (!spec.adapter_name_or_path().empty()) {
    if (!model.empty()) return;
    const fs::path folder = folder_with_adapter_config(spec);
    if (!has_adapter(folder)) refuse("{} holds no PEFT adapter", spec.adapter_name_or_path());
    spec.set_model_name_or_path(spec.adapter_name_or_path());
    return use_base_of_adapter(folder, spec);
  }
  const bool only_uses = kind == v1::Job::GENERATE || kind == v1::Job::EXPORT;
  const fs::path folder = local_path(model);
  if (!model.empty() && is_folder(model) && has_adapter(folder) && (only_uses || has_model(folder)))
    use_base_of_adapter(folder, spec);
}

struct Finder {
  Models models;
  std::vector<LocalInput> inputs;

  // Each file goes under its path from the folder that holds them all.
  void add_data(const spec::DataPart& part) {
    std::vector<fs::path> files;
    std::optional<fs::path> root;
    for (const std::string& typed : listed_paths(part.name)) {
      const fs::path path = local_path(typed);
      if (is_folder(typed)) {
        for (const std::string& name : rows_in(part.key, typed)) files.push_back(path / name);
      } else {
        if (!fs::exists(path)) refuse("{}: there is no file {}", part.key, typed);
        if (!fs::is_regular_file(path)) refuse("{}: {} is not a plain file", part.key, typed);
        files.push_back(path);
      }
      if (!root) root = is_folder(typed) ? path : path.parent_path();
      while (!is_within(path, *root)) root = root->parent_path();
    }
    if (!root) refuse("{}: no file is named", part.key);
    std::set<fs::path> seen;
    for (const fs::path& file : files) {
      if (!seen.insert(file).second) refuse("{}: {} is named twice", part.key, file.string());
      inputs.push_back({file, part.key / file.lexically_relative(*root)});
    }
  }

  void add_dataset(const std::string& name) {
    const fs::path key = spec::kDatasetKey;
    const fs::path path = local_path(name);
    if (is_folder(name)) {
      std::vector<std::string> files = rows_in(key, name);
      if (fs::exists(path / kDatasetCard)) files.emplace_back(kDatasetCard);
      for (const std::string& file : files) inputs.push_back({path / file, key / file});
    } else if (fs::is_regular_file(path)) {
      refuse("dataset_name: {} is a file; give it as train_file", name);
    } else if (!is_repository_id(name)) {
      refuse("dataset_name: {} is neither a folder nor a Hub id", name);
    }
  }

  void add_model(const std::string& key, std::string& name) {
    if (!is_folder(name)) {
      const bool is_remote_path = name.starts_with('/') && models == Models::kUpload;
      if (is_remote_path || is_repository_id(name)) return;
      refuse("{}: {} is neither a folder nor a Hub id", key, name);
    }
    const fs::path folder = fs::canonical(local_path(name));
    if (!fs::exists(folder / "config.json") && !has_adapter(folder)) {
      refuse("{}: {} holds neither config.json nor adapter_config.json", key, name);
    }
    name = folder;
    if (models == Models::kReadInPlace) return;
    // A teacher or a reward model may be either, or an adapter beside its base.
    const bool is_frozen = key == spec::kTeacherKey || key == spec::kRewardModelKey;
    std::vector<std::vector<std::string>> lists = {description_file_names(folder)};
    if (key == spec::kAdapterKey || (is_frozen && has_adapter(folder)))
      lists.push_back(weight_file_names(folder, kAdapterStem));
    if (is_frozen ? has_model(folder) : key != spec::kAdapterKey)
      lists.push_back(weight_file_names(folder, kModelStem));
    for (const std::vector<std::string>& names : lists) {
      for (const std::string& file : names) {
        if (fs::exists(folder / file)) inputs.push_back({folder / file, fs::path(key) / file});
      }
    }
  }

  void add_checkpoint(const std::string& name) {
    if (!is_folder(name))
      refuse("{}: expected a checkpoint's folder, got '{}'", spec::kResumeKey, name);
    for (const std::string& file : list_files(local_path(name))) {
      inputs.push_back({local_path(name) / file, fs::path(spec::kResumeKey) / file});
    }
  }
};

}  // namespace

std::vector<LocalInput> find_local_inputs(v1::Job& job, Models models,
                                          const fs::path& prompts_file) {
  v1::JobSpec& spec = *job.mutable_spec();

  if (spec.hub_token() == "true") {
    spec.set_hub_token(hub::Settings::from_environment().token);
    if (spec.hub_token().empty())
      refuse("hub_token is true, but there is no HF_TOKEN and no token file");
  }
  if (spec::source_job(job).empty()) pair_adapter_with_base(spec, job.kind());
  std::error_code not_there;
  if (const fs::path file = local_path(spec.chat_template());
      fs::is_regular_file(file, not_there)) {
    spec.set_chat_template(data::read_text(file));
  }
  if (spec.has_deepspeed()) read_settings("deepspeed", *spec.mutable_deepspeed());
  if (spec.has_fsdp_config()) read_settings("fsdp_config", *spec.mutable_fsdp_config());

  // The server resolves the job again, and is the one to put the notices in its log.
  v1::Job resolved = job;
  const bool has_model = spec::source_job(job).empty();
  if (has_model) spec::resolve(resolved);

  Finder finder{models, {}};
  Problems problems;
  for (const auto& [key, resolved_name] : spec::named_models(resolved.spec())) {
    const auto& reflection = *v1::JobSpec::GetReflection();
    std::string name = reflection.GetString(spec, spec::find_field(key));
    problems.collect([&, key = key] { finder.add_model(key, name); });
    reflection.SetString(&spec, spec::find_field(key), name);
  }
  if (resolved.spec().has_resume_from_checkpoint()) {
    problems.collect([&] { finder.add_checkpoint(spec.resume_from_checkpoint()); });
  }
  for (const spec::DataPart& part : spec::data_parts(resolved.spec())) {
    if (part.source == spec::DataPart::Source::kFiles)
      problems.collect([&] { finder.add_data(part); });
  }
  if (resolved.spec().has_dataset_name())
    problems.collect([&] { finder.add_dataset(spec.dataset_name()); });
  problems.refuse_if_any();
  if (auto images = pack_local_images(resolved, finder.inputs, prompts_file))
    finder.inputs.push_back(*images);
  return finder.inputs;
}

}  // namespace hone::client
