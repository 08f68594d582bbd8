#include "common/hub/data_files.h"

#include <ranges>

#include "common/data_format.h"
#include "common/hub/splits.h"
#include "common/spec/data_parts.h"

namespace hone::hub {
namespace {

using Source = spec::DataPart::Source;

// By their paths under the key.
LocalFiles files_under(const LocalFiles& local, const std::string& key) {
  LocalFiles found;
  for (const auto& [name, path] : local) {
    if (name.starts_with(key + "/")) found.emplace_back(name.substr(key.size() + 1), path);
  }
  return found;
}

class Dataset {
 public:
  Dataset(internal::Task& task, const LocalFiles& local, const Settings& settings,
          const Repository::Announce& announce, const std::stop_token& stop)
      : spec_(task.job().spec()), announce_(announce) {
    for (const auto& file : files_under(local, spec::kDatasetKey)) paths_.insert(file);
    if (paths_.empty()) {
      repository_.emplace(settings, Kind::kDataset, spec_.dataset_name(), spec_.dataset_revision(),
                          stop);
      task.mutable_job()->mutable_summary()->set_dataset_commit(repository_->commit());
      for (const std::string& name : repository_->files())
        paths_[name] = repository_->folder() / name;
    }
    std::vector<std::string> names;
    names.reserve(paths_.size());
    for (const auto& [name, path] : paths_) names.push_back(name);
    const std::string card = paths_.contains(kDatasetCard) ? read_file(fetch(kDatasetCard)) : "";
    try {
      splits_ = find_splits(names, card, spec_.dataset_config_name());
    } catch (const Error& error) {
      refuse("{}: {}", spec_.dataset_name(), error.what());
    }
  }

  LocalFiles files_of(const std::string& key) {
    LocalFiles files;
    for (const std::string& name : split_for(key)) files.emplace_back(name, fetch(name));
    return files;
  }

 private:
  fs::path fetch(const std::string& name) {
    if (repository_) repository_->fetch({name}, announce_);
    return paths_.at(name);
  }

  const std::vector<std::string>& split_for(const std::string& key) const {
    std::string split = "test";
    std::string remedy = "give a test_file";
    if (key == spec::kTrainKey) {
      split = spec_.dataset_train_split();
      remedy = "set dataset_train_split";
    } else if (key == spec::kValidationKey) {
      if (splits_.contains("validation")) split = "validation";
      if (spec_.has_dataset_test_split()) split = spec_.dataset_test_split();
      remedy = "set dataset_test_split or validation_split_percentage";
    }
    if (splits_.contains(split)) return splits_.at(split);
    refuse("{} has no split '{}', only {}; {}", spec_.dataset_name(), split,
           fmt::join(std::views::keys(splits_), ", "), remedy);
  }

  const v1::JobSpec& spec_;
  const Repository::Announce& announce_;
  std::optional<Repository> repository_;
  std::map<std::string, fs::path> paths_;
  Splits splits_;
};

}  // namespace

void find_data_files(internal::Task& task, const LocalFiles& local, const Settings& settings,
                     const Repository::Announce& announce, const std::stop_token& stop) {
  std::optional<Dataset> dataset;
  for (const spec::DataPart& part : spec::data_parts(task.job().spec())) {
    if (part.source == Source::kDataset && !dataset)
      dataset.emplace(task, local, settings, announce, stop);
    const LocalFiles files = part.source == Source::kDataset ? dataset->files_of(part.key)
                                                             : files_under(local, part.key);
    for (const auto& [name, path] : files) {
      internal::Task::DataFile& file = *task.add_data_files();
      const bool is_as_typed = files.size() == 1 && part.name.ends_with("/" + name);
      file.set_key(part.key);
      file.set_name(is_as_typed ? part.name : name);
      file.set_path(path);
    }
  }
}

}  // namespace hone::hub
