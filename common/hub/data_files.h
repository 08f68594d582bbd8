#pragma once

#include <set>

#include "common/hub/repository.h"
#include "common/hub/splits.h"
#include "hone/internal/task.pb.h"

namespace hone::hub {

// The files that a job's rows come from: its uploads, and data sets on the Hub.
class DataFiles {
 public:
  // Lists them in the task, and pins the data sets in its summary. It fetches the splits that the
  // job reads whole, and marks the files of the others as `on_demand`.
  DataFiles(internal::Task& task, const Settings& settings);

  // For such a file.
  void fetch(const internal::Task::DataFile& file);

 private:
  struct Dataset {
    // Unless it is uploaded.
    std::optional<Repository> repository;
    std::map<std::string, fs::path> paths;
    Splits splits;
    // Those of the Hub's files that the job reads.
    std::set<std::string> counted;
  };

  void list(internal::Task& task, const spec::DataPart& part, int source, int slice);
  Dataset& open(internal::Task& task, const spec::Source& source);
  // Refuses a file of the Hub that takes the job past its limit.
  void count(Dataset& dataset, const std::string& name);

  Settings settings_;
  // By the keys of their sources; and by the paths of their files that are fetched on demand.
  std::map<std::string, Dataset> datasets_;
  std::map<std::string, std::pair<Dataset*, std::string>> on_demand_;
  std::int64_t most_bytes_;
  std::int64_t bytes_ = 0;
};

}  // namespace hone::hub
