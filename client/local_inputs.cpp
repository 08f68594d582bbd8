#include "client/local_inputs.h"

#include <absl/strings/str_split.h>
#include <glob.h>

#include <set>

#include "client/local_images.h"
#include "common/base/text.h"
#include "common/formats/data_format.h"
#include "common/formats/model_folder.h"
#include "common/hub/repository.h"
#include "common/spec/adapters.h"
#include "common/spec/job_reference.h"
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

// Sorted; a pattern that matches nothing stands for itself.
std::vector<std::string> matching_paths(const std::string& pattern) {
  glob_t found{};
  const bool is_pattern =
      pattern.find_first_of("*?[") != std::string::npos && !fs::exists(local_path(pattern));
  if (!is_pattern || ::glob(local_path(pattern).c_str(), 0, nullptr, &found) != 0) return {pattern};
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  ::globfree(&found);
  return paths;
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
      std::ranges::copy(matching_paths(std::string(absl::StripAsciiWhitespace(piece))),
                        std::back_inserter(paths));
    }
  }
  return paths;
}

// `save_to_disk` leaves the shards of an earlier save where they are.
bool is_left_over(const fs::path& file) {
  const fs::path folder = file.parent_path();
  if (!fs::exists(folder / kSavedInfo)) return false;
  const auto shards = Fields(read_optional_json(folder / kSavedState), folder / kSavedState)
                          .find<std::vector<Json>>("_data_files");
  return shards && std::ranges::count(*shards, Json{{"filename", file.filename()}}) == 0;
}

std::vector<std::string> rows_in(const std::string& key, const std::string& folder) {
  std::vector<std::string> names = rows_among(list_files(local_path(folder)));
  std::erase_if(names,
                [&](const std::string& name) { return is_left_over(local_path(folder) / name); });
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
    if (!model.empty() || spec::JobReference::parse(spec.adapter_name_or_path())) return;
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
  void add_files(const spec::Source& source) {
    std::vector<fs::path> files;
    std::optional<fs::path> root;
    for (const std::string& typed : listed_paths(source.path)) {
      const fs::path path = local_path(typed);
      if (is_folder(typed)) {
        if (fs::exists(path / kSavedSplits))
          refuse("{}: {} holds several splits; give it as dataset_name, or name the folder of one",
                 source.key, typed);
        for (const std::string& name : rows_in(source.key, typed)) files.push_back(path / name);
      } else {
        if (!fs::exists(path)) refuse("{}: there is no file {}", source.key, typed);
        if (!fs::is_regular_file(path)) refuse("{}: {} is not a plain file", source.key, typed);
        files.push_back(path);
      }
      if (!root) root = is_folder(typed) ? path : path.parent_path();
      while (!is_within(path, *root)) root = root->parent_path();
    }
    if (!root) refuse("{}: no file is named", source.key);
    std::set<fs::path> seen;
    for (const fs::path& file : files) {
      if (!seen.insert(file).second) refuse("{}: {} is named twice", source.key, file.string());
      inputs.push_back({file, source.key / file.lexically_relative(*root)});
    }
  }

  void add_dataset(const spec::Source& source) {
    const std::string& name = source.path;
    const fs::path key = source.key;
    const fs::path path = local_path(name);
    if (is_folder(name)) {
      std::vector<std::string> files = rows_in(key, name);
      if (fs::exists(path / kDatasetCard)) files.emplace_back(kDatasetCard);
      for (const std::string& file : files) inputs.push_back({path / file, key / file});
    } else if (fs::is_regular_file(path)) {
      if (source.key == spec::kDatasetKey)
        refuse("dataset_name: {} is a file; give it as train_file", name);
      refuse("{}: {} does not end as a file of {} does", source.key, name, kDataFormats);
    } else if (!is_repository_id(name)) {
      refuse("{}: {} is neither a folder nor a Hub id", source.key, name);
    }
  }

  // Returns whether it is a file. A first stage in Hone leaves a whole model in place of that.
  bool add_connector_file(std::string& name) {
    const fs::path path = local_path(name);
    if (std::error_code not_there; fs::is_regular_file(path, not_there)) {
      const char* as =
          path.extension() == ".safetensors" ? "model.safetensors" : "pytorch_model.bin";
      inputs.push_back({path, fs::path(spec::kConnectorKey) / as});
      return true;
    }
    if (path.filename() == "mm_projector.bin") name = fs::absolute(path).parent_path();
    return false;
  }

  void add_model(const std::string& key, std::string& name) {
    if (spec::JobReference::parse(name)) return;
    if (key == spec::kConnectorKey && add_connector_file(name)) return;
    if (!is_folder(name)) {
      const bool is_remote_path = name.starts_with('/') && models != Models::kReadInPlace;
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
    if (models == Models::kUpload && (is_frozen ? has_model(folder) : key != spec::kAdapterKey))
      lists.push_back(weight_file_names(folder, kModelStem));
    for (const std::vector<std::string>& names : lists) {
      for (const std::string& file : names) {
        if (fs::exists(folder / file)) inputs.push_back({folder / file, fs::path(key) / file});
      }
    }
  }

  void add_checkpoint(const std::string& name) {
    if (spec::JobReference::parse(name)) return;
    if (!is_folder(name))
      refuse("{}: expected a checkpoint's folder, got '{}'", spec::kResumeKey, name);
    for (const std::string& file : list_files(local_path(name))) {
      inputs.push_back({local_path(name) / file, fs::path(spec::kResumeKey) / file});
    }
  }
};

}  // namespace

std::pair<v1::Job, std::vector<std::string>> resolve_ahead(const v1::Job& given) {
  v1::Job job = given;
  v1::JobSpec& spec = *job.mutable_spec();
  if (spec.model_name_or_path().empty() && spec::JobReference::parse(spec.adapter_name_or_path()))
    spec.set_model_name_or_path(spec.adapter_name_or_path());
  if (spec::JobReference::parse(spec.model_name_or_path()) && !spec::uses_lora(spec) &&
      (spec::quantises(spec) || spec.has_loraplus_lr_ratio()))
    spec.set_adapter_name_or_path(spec.model_name_or_path());
  std::vector<std::string> notices = spec::resolve(job);
  return {job, notices};
}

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
  const v1::Job resolved =
      spec::only_uses_model(job) && !spec::source_job(job).empty() ? job : resolve_ahead(job).first;
  Finder finder{models, {}};
  Problems problems;
  for (auto& [key, name] : spec::named_models(spec)) {
    problems.collect([&, key = key, &name = name] { finder.add_model(key, name); });
    spec::rename_model(spec, key, name);
  }
  if (resolved.spec().has_resume_from_checkpoint()) {
    problems.collect([&] { finder.add_checkpoint(spec.resume_from_checkpoint()); });
  }
  for (const spec::Source& source : spec::data_sources(resolved.spec()))
    problems.collect(
        [&] { source.is_files ? finder.add_files(source) : finder.add_dataset(source); });
  problems.refuse_if_any();
  if (auto images = pack_local_images(resolved, finder.inputs, prompts_file))
    finder.inputs.push_back(*images);
  return finder.inputs;
}

}  // namespace hone::client
