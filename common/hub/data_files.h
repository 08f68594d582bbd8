#pragma once

#include <utility>

#include "common/hub/repository.h"
#include "hone/internal/task.pb.h"

namespace hone::hub {

// Each path in a job's `inputs`, and where that file is on this disk.
using LocalFiles = std::vector<std::pair<std::string, fs::path>>;

// Lists in the task the files that its rows come from. A data set that is not among `local` is
// fetched from the Hub, as far as the job uses it, and pinned in the task's summary.
void find_data_files(internal::Task& task, const LocalFiles& local, const Settings& settings,
                     const Repository::Announce& announce, const std::stop_token& stop);

}  // namespace hone::hub
