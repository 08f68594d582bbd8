#include "common/hub/data_files.h"

#include <ranges>

#include "common/base/text.h"
#include "common/formats/data_format.h"
#include "common/hub/splits.h"
#include "common/spec/data_parts.h"

namespace hone::hub {
namespace {

using Source = spec::DataPart::Source;

// Each name, and where that file is on this disk.
using LocalFiles = std::vector<std::pair<std::string, fs::path>>;

// By their paths under the key.
LocalFiles files_under(const internal::Task& task, const std::string& key) {
  LocalFiles found;
  for (const internal::Task::DataFile& file : task.uploads()) {
    if (file.name().starts_with(key + "/"))
      found.emplace_back(file.name().substr(key.size() + 1), file.path());
  }
  return found;
}

// As `datasets` would choose it.

const std::vector<std::string>& split_for(const std::string& key, const v1::JobSpec& spec,
                                          const Splits& splits) {
  std::string split = "test";
  std::string remedy = "give a test_file";
  if (key == spec::kTrainKey) {
    split = spec.dataset_train_split();
    remedy = "set dataset_train_split";
  } else if (key == spec::kValidationKey) {
    if (splits.contains("validation")) split = "validation";
    if (spec.has_dataset_test_split()) split = spec.dataset_test_split();
    remedy = "set dataset_test_split or validation_split_percentage";
  }
  if (splits.contains(split)) return splits.at(split);
  refuse("{} has no split '{}', only {}; {}", spec.dataset_name(), split,
         fmt::join(std::views::keys(splits), ", "), remedy);
}

}  // namespace

DataFiles::DataFiles(internal::Task& task, const Settings& settings)
    : most_bytes_(task.access().dataset_bytes()) {
  const v1::JobSpec& spec = task.job().spec();
  for (const spec::DataPart& part : spec::data_parts(spec)) {
    const bool is_split = part.source == Source::kDataset;
    if (is_split && splits_.empty()) open_dataset(task, settings);
    LocalFiles files;
    if (!is_split) files = files_under(task, part.key);
    for (const std::string& name :
         is_split ? split_for(part.key, spec, splits_) : std::vector<std::string>())
      files.emplace_back(name, paths_.at(name));
    const bool is_remote = is_split && repository_;
    for (const auto& [name, path] : files) {
      internal::Task::DataFile& file = *task.add_data_files();
      const bool is_as_typed = files.size() == 1 && part.name.ends_with("/" + name) && !is_remote;
      file.set_key(part.key);
      file.set_name(is_as_typed ? part.name : name);
      file.set_path(path);
      file.set_on_demand(is_remote && part.max_rows > 0);
      if (is_remote && !file.on_demand()) count(name);
    }
  }
  if (repository_) repository_->fetch({counted_.begin(), counted_.end()});
}

void DataFiles::open_dataset(internal::Task& task, const Settings& settings) {
  const v1::JobSpec& spec = task.job().spec();
  for (const auto& file : files_under(task, spec::kDatasetKey)) paths_.insert(file);
  if (paths_.empty()) {
    const std::string pinned = task.job().summary().dataset_commit();
    repository_.emplace(settings, Kind::kDataset, spec.dataset_name(),
                        pinned.empty() ? spec.dataset_revision() : pinned, std::stop_token());
    task.mutable_job()->mutable_summary()->set_dataset_commit(repository_->commit());
    for (const auto& [name, size] : repository_->files())
      paths_[name] = repository_->folder() / name;
    repository_->fetch({kDatasetCard});
  }
  std::vector<std::string> names;
  names.reserve(paths_.size());
  for (const auto& [name, path] : paths_) names.push_back(name);
  const std::string card = paths_.contains(kDatasetCard) ? read_file(paths_.at(kDatasetCard)) : "";
  try {
    splits_ = find_splits(names, card, spec.dataset_config_name());
  } catch (const Error& error) {
    refuse("{}: {}", spec.dataset_name(), error.what());
  }
}

void DataFiles::count(const std::string& name) {
  if (counted_.insert(name).second) bytes_ += repository_->files().at(name);
  if (most_bytes_ == 0 || bytes_ <= most_bytes_) return;
  fail(Code::kFailedPrecondition,
       "the job needs more than {} of its data set, which is the worker's --max_dataset_size; "
       "max_train_samples fetches only the first files",
       format_bytes(most_bytes_));
}

void DataFiles::fetch(const internal::Task::DataFile& file) {
  count(file.name());
  repository_->fetch({file.name()});
}

}  // namespace hone::hub
