#include "worker/agent/staging.h"

#include "common/checkpoint_folder.h"
#include "common/hub/data_files.h"
#include "common/model_folder.h"
#include "common/spec/resolve.h"
#include "common/text.h"
#include "shapes/model_config.h"

namespace hone::agent {
namespace {

// A model or an adapter whose description is on the disk. Its weights may not be yet.
struct Located {
  fs::path folder;
  std::optional<hub::Repository> repository;

  std::string commit() const { return repository ? repository->commit() : ""; }
};

// What a job's own token fetches goes to a cache of that token's, so no other job is served from
// it.
hub::Settings hub_for(const Context& context, const std::string& token) {
  hub::Settings settings = context.hub;
  if (token.empty()) return settings;
  settings.token = token;
  settings.cache = context.cache.hub_cache_for(token);
  return settings;
}

struct Stager {
  const Context& context;
  const rpc::Transfers& transfers;
  const fs::path& folder;
  const std::function<void(const std::string&)>& say;
  const std::stop_token& stop;
  hub::Settings hub;
  internal::Task task;
  std::vector<std::optional<File>> in_use;
  hub::LocalFiles data;

  // Models are large and come again, so they are kept between jobs. So is any file that several
  // ranks may need, which then share one copy.
  void download(const v1::File& file, const fs::path& target) const {
    const bool is_model =
        file.path().starts_with(spec::kModelKey) || file.path().starts_with(spec::kTowerKey);
    const bool is_shared = task.job().spec().num_processes() > 1 &&
                           task.job().state() != v1::Job::PREPARING &&
                           context.identity.devices_size() > 1;
    if (!is_model && !is_shared) return transfers.download(file, target, stop);
    const fs::path entry = context.cache.blob_entry(file.sha256());
    const std::optional<File> kept = context.cache.use(entry);
    const File lock = File::for_writing(entry / "lock");
    lock.lock(stop);
    if (!fs::exists(entry / "content")) transfers.download(file, entry / "content", stop);
    fs::create_hard_link(entry / "content", make_folder(target.parent_path()) / target.filename());
  }

  // The worker's own folder holds other users' files, and is closed wherever it lies.
  fs::path resolve_in_root(const fs::path& path) const {
    fs::path real = fs::weakly_canonical(path);
    if (!is_within(real, context.identity.model_root()) || is_within(real, context.work_dir)) {
      fail(Code::kPermissionDenied, "{} is not under this worker's --model_root", path.string());
    }
    return real;
  }

  fs::path locate_in_root(const std::string& key, const std::string& name) const {
    fs::path path = resolve_in_root(name);
    if (!fs::is_directory(path)) refuse("{}: {} is not a folder", key, name);
    for (const std::string& file : description_file_names()) resolve_in_root(path / file);
    for (const std::string& file : pickled_file_names(path)) resolve_in_root(path / file);
    for (const std::string& file : weight_file_names(path)) resolve_in_root(path / file);
    return path;
  }

  fs::path download_all(const Files& files, const fs::path& target) const {
    for (const v1::File& file : files) download(file, target / checked_relative(file.path()));
    return target;
  }

  hub::Repository::Announce announcer() const {
    return [this](const std::string& name, std::int64_t size) {
      if (size > 1 << 20) say(fmt::format("downloading {} ({})", name, format_bytes(size)));
    };
  }

  void fetch(Located& located, const std::vector<std::string>& names) const {
    if (located.repository) located.repository->fetch(names, announcer());
  }

  void fetch_weights(Located& located) const {
    const std::vector<std::string> preferred = weight_file_names(located.folder);
    fetch(located, preferred);
    if (fs::exists(located.folder / preferred.front())) return;
    fetch(located, pickled_file_names(located.folder));
    fetch(located, weight_file_names(located.folder));
  }

  Located locate(const std::string& key, const std::string& name, const std::string& revision) {
    if (spec::has_input(task.job(), key)) return {folder / "inputs" / key, {}};
    if (name.starts_with('/')) return {locate_in_root(key, name), {}};
    in_use.push_back(
        context.cache.use(hub::Repository::root_in(hub.cache, hub::Kind::kModel, name)));
    const hub::Repository repository(hub, hub::Kind::kModel, name, revision, stop);
    Located located{repository.folder(), repository};
    fetch(located, description_file_names());
    // Weights are fetched last, so a cache that has them has the rest.
    repository.require_if_unreachable(weight_file_names(located.folder));
    return located;
  }

  void stage_models() {
    v1::JobSpec& spec = *task.mutable_job()->mutable_spec();
    v1::Summary& summary = *task.mutable_job()->mutable_summary();
    const auto pinned_or = [](const std::string& commit, const std::string& revision) {
      return commit.empty() ? revision : commit;
    };
    const auto locate_model = [&](const std::string& pinned) {
      return locate(spec::kModelKey, spec.model_name_or_path(),
                    pinned_or(pinned, spec.model_revision()));
    };

    // A generation or an export may name an adapter as its model. Its pinned commit is then the
    // adapter's.
    std::optional<Located> adapter;
    if (spec.has_adapter_name_or_path()) {
      adapter = locate(spec::kAdapterKey, spec.adapter_name_or_path(),
                       pinned_or(summary.adapter_commit(), "main"));
    }
    Located model =
        locate_model(adapter ? summary.model_commit()
                             : pinned_or(summary.adapter_commit(), summary.model_commit()));
    if (is_adapter(model.folder)) {
      if (adapter || task.job().kind() == v1::Job::TRAIN) {
        refuse("{} is an adapter: give it as {}, and its base as the model",
               spec.model_name_or_path(), spec::kAdapterKey);
      }
      adapter = model;
      use_base_of_adapter(model.folder, spec);
      model = locate_model(summary.model_commit());
    }

    // An unknown architecture is refused before its weights are downloaded.
    shapes::read_model_config(model.folder);
    fetch_weights(model);
    summary.set_model_commit(model.commit());
    (*task.mutable_inputs())[spec::kModelKey] = model.folder;
    if (spec.has_vision_tower()) {
      Located tower = locate(spec::kTowerKey, spec.vision_tower(),
                             pinned_or(summary.vision_tower_commit(), "main"));
      fetch_weights(tower);
      summary.set_vision_tower_commit(tower.commit());
      (*task.mutable_inputs())[spec::kTowerKey] = tower.folder;
    }
    if (!adapter) return;
    if (!is_adapter(adapter->folder))
      refuse("{} holds no PEFT adapter", spec.adapter_name_or_path());
    fetch_weights(*adapter);
    summary.set_adapter_commit(adapter->commit());
    (*task.mutable_inputs())[spec::kAdapterKey] = adapter->folder;
  }

  // A preparation needs the data files, and the size of a checkpoint's steps; an attempt needs
  // their tokens, and where to go on from.
  void stage_uploads(const v1::ClaimJobResponse& claim) {
    const bool preparing = claim.job().state() == v1::Job::PREPARING;
    auto& inputs = *task.mutable_inputs();
    for (const v1::File& file : claim.job().inputs()) {
      const std::string key = file.path().substr(0, file.path().find('/'));
      const bool is_model =
          key == spec::kModelKey || key == spec::kAdapterKey || key == spec::kTowerKey;
      const bool is_data = !is_model && key != spec::kResumeKey;
      const bool is_state = file.path() == fs::path(spec::kResumeKey) / kResumeStateFile;
      const bool wanted =
          is_model || (preparing ? is_data || is_state : !is_data && !claim.has_checkpoint());
      if (!wanted) continue;
      const fs::path target = folder / "inputs" / checked_relative(file.path());
      download(file, target);
      if (is_data && key != spec::kImagesKey) {
        data.emplace_back(file.path(), target);
      } else {
        inputs[key] = folder / "inputs" / key;
      }
    }
    if (preparing) return;
    task.set_prepared_dir(download_all(claim.prepared(), folder / "prepared"));
    if (claim.has_checkpoint()) {
      inputs[spec::kResumeKey] = download_all(claim.checkpoint().files(), folder / "checkpoint");
    } else if (inputs.contains(spec::kResumeKey)) {
      verify_checkpoint(inputs[spec::kResumeKey], stop);
    }
  }

  void stage_data() {
    const v1::JobSpec& spec = task.job().spec();
    if (spec.has_dataset_name() && !spec::has_input(task.job(), spec::kDatasetKey)) {
      in_use.push_back(context.cache.use(
          hub::Repository::root_in(hub.cache, hub::Kind::kDataset, spec.dataset_name())));
    }
    hub::find_data_files(task, data, hub, announcer(), stop);
    task.set_token_cache(context.token_cache.value_or(context.cache.token_cache()));
  }
};

}  // namespace

Staged stage(const Context& context, const v1::ClaimJobResponse& claim,
             const rpc::Transfers& transfers, const fs::path& folder,
             const std::function<void(const std::string&)>& say, const std::stop_token& stop) {
  Stager stager{context, transfers, folder, say, stop, hub_for(context, claim.hub_token())};
  *stager.task.mutable_job() = claim.job();
  stager.task.set_scratch_dir(make_folder(folder / "scratch"));
  stager.task.set_output_dir(make_folder(folder / "output"));
  stager.task.set_threads(context.threads);
  stager.task.set_snapshot_bytes(context.snapshot_bytes);
  stager.task.set_feature_cache_bytes(context.feature_cache_bytes);
  stager.stage_uploads(claim);
  if (claim.job().state() == v1::Job::PREPARING) stager.stage_data();
  stager.stage_models();
  return {std::move(stager.task), std::move(stager.in_use)};
}

}  // namespace hone::agent
