#include "common/hub/data_files.h"

#include <ranges>

#include "common/base/text.h"
#include "common/formats/data_format.h"

namespace hone::hub {
namespace {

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

// Without a name, the training rows are `train`, and the others as `datasets` would choose them.
std::vector<std::string> files_of_split(std::string split, const spec::DataPart& part,
                                        const spec::Source& source, const Splits& splits) {
  const bool is_entry = source.key != spec::kDatasetKey;
  if (split.empty() && part.key == spec::kTrainKey) split = "train";
  if (split.empty() && is_entry && splits.size() == 1) split = splits.begin()->first;
  if (split.empty()) split = splits.contains("validation") ? "validation" : "test";
  if (splits.contains(split)) return splits.at(split);
  refuse("{} has no split '{}', only {}; {}", source.path, split,
         fmt::join(std::views::keys(splits), ", "),
         is_entry                      ? "give its entry a split"
         : part.key == spec::kTrainKey ? "set dataset_train_split"
         : part.key == spec::kTestKey  ? "give a test_file"
                                       : "set dataset_test_split or validation_split_percentage");
}

}  // namespace

DataFiles::DataFiles(internal::Task& task, const Settings& settings)
    : settings_(settings), most_bytes_(task.access().dataset_bytes()) {
  for (const spec::DataPart& part : spec::data_parts(task.job().spec())) {
    for (int source = 0; source < std::ssize(part.sources); ++source) {
      for (int slice = 0; slice < std::ssize(part.sources[source].slices); ++slice)
        list(task, part, source, slice);
    }
  }
  for (const auto& [key, dataset] : datasets_) {
    if (dataset.repository)
      dataset.repository->fetch({dataset.counted.begin(), dataset.counted.end()});
  }
}

void DataFiles::list(internal::Task& task, const spec::DataPart& part, int source, int slice) {
  const spec::Source& from = part.sources[source];
  Dataset* dataset = from.is_files ? nullptr : &open(task, from);
  LocalFiles files = dataset ? LocalFiles() : files_under(task, from.key);
  if (dataset) {
    for (const std::string& name :
         files_of_split(from.slices[slice].split, part, from, dataset->splits))
      files.emplace_back(name, dataset->paths.at(name));
  }
  const bool is_remote = dataset && dataset->repository;
  for (const auto& [name, path] : files) {
    internal::Task::DataFile& file = *task.add_data_files();
    const bool is_as_typed = files.size() == 1 && from.path.ends_with("/" + name) && !is_remote;
    const bool needs_owner = dataset && from.key != spec::kDatasetKey;
    file.set_key(part.key);
    file.set_source(source);
    file.set_slice(slice);
    file.set_name(is_as_typed   ? from.path
                  : needs_owner ? (fs::path(from.path) / name).string()
                                : name);
    file.set_path(path);
    if (!is_remote) continue;
    file.set_commit(dataset->repository->commit());
    file.set_on_demand(part.max_rows > 0 || from.slices[slice].to);
    file.on_demand() ? void(on_demand_[path] = {dataset, name}) : count(*dataset, name);
  }
}

DataFiles::Dataset& DataFiles::open(internal::Task& task, const spec::Source& source) {
  const auto [place, is_new] = datasets_.try_emplace(source.key);
  auto& [repository, paths, splits, counted] = place->second;
  if (!is_new) return place->second;
  for (const auto& file : files_under(task, source.key)) paths.insert(file);
  if (paths.empty()) {
    v1::Summary& summary = *task.mutable_job()->mutable_summary();
    std::string& pinned = source.key == spec::kDatasetKey
                              ? *summary.mutable_dataset_commit()
                              : (*summary.mutable_dataset_commits())[source.key];
    repository.emplace(settings_, Kind::kDataset, source.path,
                       pinned.empty() ? source.revision : pinned, std::stop_token());
    pinned = repository->commit();
    for (const auto& [name, size] : repository->files()) paths[name] = repository->folder() / name;
    repository->fetch({kDatasetCard});
  }
  const auto names = std::views::keys(paths);
  const std::string card = paths.contains(kDatasetCard) ? read_file(paths.at(kDatasetCard)) : "";
  try {
    splits = find_splits({names.begin(), names.end()}, card, source);
  } catch (const Error& error) {
    refuse("{}: {}", source.path, error.what());
  }
  return place->second;
}

void DataFiles::count(Dataset& dataset, const std::string& name) {
  if (dataset.counted.insert(name).second) bytes_ += dataset.repository->files().at(name);
  if (most_bytes_ == 0 || bytes_ <= most_bytes_) return;
  fail(Code::kFailedPrecondition,
       "the job needs more than {} of its data set, which is the worker's --max_dataset_size; "
       "max_train_samples fetches only the first files",
       format_bytes(most_bytes_));
}

void DataFiles::fetch(const internal::Task::DataFile& file) {
  const auto& [dataset, name] = on_demand_.at(file.path());
  count(*dataset, name);
  dataset->repository->fetch({name});
}

}  // namespace hone::hub
