#include "client/local_inputs.h"

#include "common/hub/repository.h"
#include "common/model_folder.h"
#include "common/spec/resolve.h"
#include "common/text.h"
#include "data/lines.h"

namespace hone::client {
namespace {

// A shell does not expand `~` in a job file, or after `=`.
fs::path local_path(const std::string& typed) { return expand_home(typed).lexically_normal(); }

bool is_folder(const std::string& typed) {
  std::error_code not_there;
  return fs::is_directory(local_path(typed), not_there);
}

struct Finder {
  Models models;
  std::vector<LocalInput> inputs;

  void add_data(const spec::DataFile& file) {
    const fs::path source = local_path(file.path);
    if (!fs::exists(source)) refuse("{}: there is no file {}", file.key, file.path);
    if (!fs::is_regular_file(source)) refuse("{}: {} is not a plain file", file.key, file.path);
    inputs.push_back({source, file.key + "/" + source.filename().string()});
  }

  void add_model(const std::string& key, std::string& name) {
    if (!is_folder(name)) {
      const bool is_remote_path = name.starts_with('/') && models == Models::kUpload;
      if (is_remote_path || is_repository_id(name)) return;
      refuse("{}: {} is neither a folder nor a Hub id", key, name);
    }
    const fs::path folder = fs::canonical(local_path(name));
    if (!fs::exists(folder / "config.json") && !is_adapter(folder)) {
      refuse("{}: {} holds neither config.json nor adapter_config.json", key, name);
    }
    name = folder;
    if (models == Models::kReadInPlace) return;
    for (const auto& names : {description_file_names(), weight_file_names(folder)}) {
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

std::vector<LocalInput> find_local_inputs(v1::Job& job, Models models) {
  v1::JobSpec& spec = *job.mutable_spec();
  const std::string model = spec.model_name_or_path();
  if (job.kind() == v1::Job::GENERATE && is_folder(model) && is_adapter(local_path(model))) {
    use_base_of_adapter(local_path(model), spec);
  }
  if (spec.hub_token() == "true") {
    spec.set_hub_token(hub::Settings::from_environment().token);
    if (spec.hub_token().empty())
      refuse("hub_token is true, but there is no HF_TOKEN and no token file");
  }
  std::error_code not_there;
  if (const fs::path file = local_path(spec.chat_template());
      fs::is_regular_file(file, not_there)) {
    spec.set_chat_template(data::read_text(file));
  }

  // The server resolves the job again, and is the one to put the notices in its log.
  v1::Job resolved = job;
  const bool has_model = job.generation().source_job().empty();
  if (has_model) spec::resolve(resolved);

  Finder finder{models, {}};
  Problems problems;
  if (has_model) {
    problems.collect(
        [&] { finder.add_model(spec::kModelKey, *spec.mutable_model_name_or_path()); });
  }
  if (resolved.spec().has_adapter_name_or_path()) {
    problems.collect(
        [&] { finder.add_model(spec::kAdapterKey, *spec.mutable_adapter_name_or_path()); });
  }
  if (resolved.spec().has_resume_from_checkpoint()) {
    problems.collect([&] { finder.add_checkpoint(spec.resume_from_checkpoint()); });
  }
  for (const spec::DataFile& file : spec::data_files(resolved.spec())) {
    problems.collect([&] { finder.add_data(file); });
  }
  problems.refuse_if_any();
  return finder.inputs;
}

}  // namespace hone::client
