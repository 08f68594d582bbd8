#include "data/staging/models.h"

#include "arch/architecture.h"
#include "arch/families/cambrian.h"
#include "arch/families/families.h"
#include "common/base/cache_entries.h"
#include "common/formats/model_folder.h"
#include "common/formats/tensor_files.h"
#include "common/spec/adapters.h"
#include "common/spec/resolve.h"
#include "common/spec/uses.h"
#include "data/prepare/cambrian_description.h"
#include "data/prepare/frozen_models.h"

namespace hone::data {
namespace {

// A model or an adapter whose description is on the disk. Its weights may not be yet.
struct Located {
  fs::path folder;
  std::optional<hub::Repository> repository;

  std::string commit() const { return repository ? repository->commit() : ""; }
};

class ModelFinder {
 public:
  ModelFinder(Task& task, Weights weights, Reporter& reporter)
      : task_(task),
        spec_(*task.mutable_job()->mutable_spec()),
        summary_(*task.mutable_job()->mutable_summary()),
        weights_(weights),
        reporter_(reporter),
        hub_(hub_settings(task, reporter)) {}

  std::vector<std::optional<File>> run() {
    std::optional<Located> adapter;
    if (spec_.has_adapter_name_or_path())
      adapter = locate(spec::kAdapterKey, spec_.adapter_name_or_path(), summary_.adapter_commit(),
                       "main");
    // The pinned commit of an adapter that is named as the model is the adapter's.
    const bool may_be_adapter = !adapter && !summary_.adapter_commit().empty();
    Located model =
        locate_model(may_be_adapter ? summary_.adapter_commit() : summary_.model_commit());
    if (has_adapter(model.folder)) {
      fetch_weights(model, kModelStem);
      if (adapter ? !has_model(model.folder) : !spec::only_uses_model(task_.job())) {
        refuse("{} is an adapter: give it as {}, and its base as the model",
               spec_.model_name_or_path(), spec::kAdapterKey);
      }
      if (!adapter) {
        adapter = model;
        use_base_of_adapter(model.folder, spec_);
        if (!has_model(model.folder)) model = locate_model(summary_.model_commit());
      }
    }

    // An unknown architecture is refused before its weights are downloaded.
    if (!read_optional_json(model.folder / "config.json").contains(arch::kTowerNamesKey))
      arch::read_architecture(model.folder);
    summary_.set_model_commit(take(spec::kModelKey, model, kModelStem));
    take_cambrian_parts(model.folder);
    if (spec_.has_vision_tower()) {
      const Located tower =
          locate(spec::kTowerKey, spec_.vision_tower(), summary_.vision_tower_commit(), "main");
      summary_.set_vision_tower_commit(take(spec::kTowerKey, tower, kModelStem));
    }
    if (adapter) {
      if (!has_adapter(adapter->folder))
        refuse("{} holds no PEFT adapter", spec_.adapter_name_or_path());
      summary_.set_adapter_commit(take(spec::kAdapterKey, *adapter, kAdapterStem));
      follow_quantisation(adapter->folder);
    }
    if (spec_.has_teacher_model_name_or_path())
      take_frozen(spec::kTeacherKey, spec_.teacher_model_name_or_path(),
                  spec_.teacher_model_revision(), model);
    if (spec_.has_reward_model_name_or_path())
      take_frozen(spec::kRewardModelKey, spec_.reward_model_name_or_path(), "main", model);
    return std::move(held_);
  }

 private:
  // A tower is pinned by the job's first preparation, or else by the model that was trained with
  // it.
  void take_cambrian_parts(const fs::path& model) {
    auto& commits = *summary_.mutable_frozen_model_commits();
    const Json config = read_optional_json(model / "config.json");
    const auto uploads = find_input(task_, spec::kTowersKey);
    for (const auto& [number, name] : outside_towers(spec_, model)) {
      const std::string key = spec::tower_key(number);
      if (uploads && fs::exists(*uploads / std::to_string(number)))
        (*task_.mutable_inputs())[key] = *uploads / std::to_string(number);
      const auto at = [&, number = number](const char* list, const char* rest) {
        const Json found =
            config.value(Json::json_pointer(fmt::format("/{}/{}{}", list, number, rest)), Json());
        return found.is_string() ? found.get<std::string>() : "";
      };
      const std::string pinned =
          at(arch::kTowerNamesKey, "") == name ? at(kTowerConfigsKey, "/commit") : "";
      const std::string source = arch::TowerName(name).source;
      if (!source.starts_with('/') && !is_repository_id(source))
        refuse("the tower {} is no Hub id; give its folder in {}", name, spec::kTowersKey);
      const Located tower = locate(key, source, commits[key], pinned.empty() ? "main" : pinned);
      commits[key] = take(key, tower, kModelStem);
    }
    if (!spec_.has_pretrain_mm_mlp_adapter()) return;
    const char* key = spec::kConnectorKey;
    commits[key] =
        take(key, locate(key, spec_.pretrain_mm_mlp_adapter(), commits[key], "main"), kModelStem);
  }

  // An adapter brings its base, which is often the job's own.
  void take_frozen(const std::string& key, const std::string& name, const std::string& revision,
                   const Located& own_model) {
    auto& commits = *summary_.mutable_frozen_model_commits();
    const Located named = locate(key, name, commits[key], revision);
    if (!has_adapter(named.folder)) {
      arch::read_architecture(named.folder);
      commits[key] = take(key, named, kModelStem);
      return;
    }
    commits[key] = take(key, named, kAdapterStem);
    v1::JobSpec of_base;
    use_base_of_adapter(named.folder, of_base);
    const std::string base = base_key(key);
    const Located found =
        has_model(named.folder) ? named
        : of_base.model_name_or_path() == spec_.model_name_or_path()
            ? own_model
            : locate(base, of_base.model_name_or_path(), commits[base], of_base.model_revision());
    commits[base] = take(base, found, kModelStem);
  }

  // The worker's own folder holds other users' files, and is closed wherever it lies.
  fs::path resolve_in_root(const fs::path& path) const {
    fs::path real = fs::weakly_canonical(path);
    if (!is_within(real, task_.access().model_root()) || is_within(real, task_.access().work_dir()))
      fail(Code::kPermissionDenied, "{} is not under this worker's --model_root", path.string());
    return real;
  }

  fs::path locate_in_root(const std::string& key, const std::string& name) const {
    fs::path path = resolve_in_root(name);
    if (!fs::is_directory(path)) refuse("{}: {} is not a folder", key, name);
    for (const std::string& file : description_file_names(path)) resolve_in_root(path / file);
    for (const char* stem : {kModelStem, kAdapterStem}) {
      for (const std::string& file : weight_entry_names(path, stem)) resolve_in_root(path / file);
      for (const std::string& file : weight_file_names(path, stem)) resolve_in_root(path / file);
    }
    return path;
  }

  Located locate(const std::string& key, const std::string& name, const std::string& pinned,
                 const std::string& revision) {
    if (const auto uploaded = find_input(task_, key)) return {*uploaded, {}};
    if (name.starts_with('/')) return {locate_in_root(key, name), {}};
    const fs::path root = hub::Repository::root_in(hub_.cache, hub::Kind::kModel, name);
    held_.push_back(hold_repository(task_, root));
    task_.add_repositories(root);
    const hub::Repository repository(hub_, hub::Kind::kModel, name,
                                     pinned.empty() ? revision : pinned, {});
    std::vector<std::string> names = description_file_names(repository.folder());
    for (const auto& [file, size] : repository.files()) {
      if (fs::path(file).parent_path() == kTemplatesFolder) names.push_back(file);
    }
    repository.fetch(names);
    // Weights are fetched last, so a cache that has them has the rest.
    if (repository.files().empty() && weights_ == Weights::kFetch)
      repository.require_if_unreachable(shard_names(
          repository.folder(), has_adapter(repository.folder()) ? kAdapterStem : kModelStem));
    return {repository.folder(), repository};
  }

  Located locate_model(const std::string& pinned) {
    Located found =
        locate(spec::kModelKey, spec_.model_name_or_path(), pinned, spec_.model_revision());
    // If it turns out to be an adapter, its base is not this upload.
    task_.mutable_inputs()->erase(spec::kModelKey);
    return found;
  }

  static void fetch_weights(const Located& located, const std::string& stem) {
    if (!located.repository) return;
    for (const std::string& entry : weight_entry_names(located.folder, stem)) {
      located.repository->fetch({entry});
      if (!fs::exists(located.folder / entry)) continue;
      if (entry.ends_with(".json")) located.repository->fetch(shard_names(located.folder, stem));
      return;
    }
  }

  // Returns its commit.
  std::string take(const std::string& key, const Located& located, const std::string& stem) {
    (*task_.mutable_inputs())[key] = located.folder;
    const bool is_left = weights_ == Weights::kLeaveOnTheHub && stem == kModelStem &&
                         (located.repository || !has_model(located.folder));
    if (is_left) return located.commit();
    fetch_weights(located, stem);
    if (located.repository)
      located.repository->require_if_unreachable(shard_names(located.folder, stem));
    if (task_.job().state() == v1::Job::PREPARING) const TensorFiles is_whole(located.folder, stem);
    return located.commit();
  }

  // An adapter has learnt to correct the rounding of the weights that it was trained beside.
  void follow_quantisation(const fs::path& adapter) {
    const auto base = read_training_base(adapter);
    if (!base || spec_.dtype() == "fp8") return;
    const bool has_4_bits = base->load_in_4bit();
    if (spec_.load_in_4bit() && has_4_bits && !spec_.has_use_bnb_nested_quant())
      spec_.set_use_bnb_nested_quant(base->use_bnb_nested_quant());
    const bool has_chosen = spec::quantises(spec_) ||
                            (has_4_bits ? spec_.has_load_in_4bit() : spec_.has_load_in_8bit());
    if (has_chosen || !(has_4_bits || base->load_in_8bit())) return;
    if (task_.job().state() == v1::Job::PREPARING)
      reporter_.info(
          "the base is rounded to {0} bits, as when the adapter was trained; load_in_{0}bit: false "
          "does without",
          has_4_bits ? 4 : 8);
    if (!has_4_bits) return spec_.set_load_in_8bit(true);
    spec_.set_load_in_4bit(true);
    follow_quantisation(adapter);
  }

  Task& task_;
  v1::JobSpec& spec_;
  v1::Summary& summary_;
  Weights weights_;
  Reporter& reporter_;
  hub::Settings hub_;
  std::vector<std::optional<File>> held_;
};

}  // namespace

hub::Settings hub_settings(const Task& task, Reporter& reporter) {
  hub::Settings settings = hub::Settings::from_environment();
  settings.token = task.access().hub_token();
  settings.cache = task.access().hub_cache();
  settings.hash_cache = task.access().hash_cache();
  settings.inform = [&](const std::string& text) { reporter.info("{}", text); };
  settings.warn = [&](const std::string& text) { reporter.warn("{}", text); };
  return settings;
}

std::optional<File> hold_repository(const Task& task, const fs::path& repository) {
  if (!is_within(repository, task.access().work_dir())) return std::nullopt;
  return use_entry(repository);
}

std::vector<std::optional<File>> locate_models(Task& task, Weights weights, Reporter& reporter) {
  return ModelFinder(task, weights, reporter).run();
}

}  // namespace hone::data
