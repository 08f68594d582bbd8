#pragma once

#include <set>

#include "common/hub/repository.h"
#include "common/hub/splits.h"
#include "hone/internal/task.pb.h"

namespace hone::hub {

// The files that a job's rows come from: its uploads, or a data set on the Hub.
class DataFiles {
 public:
  // Lists them in the task, and pins the data set in its summary. It fetches the splits that the
  // job reads whole, and marks the files of the others as `on_demand`.
  DataFiles(internal::Task& task, const Settings& settings);

  // For such a file.
  void fetch(const internal::Task::DataFile& file);

 private:
  void open_dataset(internal::Task& task, const Settings& settings);
  // Refuses a file of the Hub that takes the job past its limit.
  void count(const std::string& name);

  std::optional<Repository> repository_;
  std::map<std::string, fs::path> paths_;
  Splits splits_;
  std::int64_t most_bytes_;
  std::int64_t bytes_ = 0;
  std::set<std::string> counted_;
};

}  // namespace hone::hub
