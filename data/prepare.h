// A job's preparation: everything that can be checked and computed without a device.
#pragma once

#include <stop_token>
#include <string>

#include "common/task.h"

namespace hone::data {

// The name under which a GENERATE job's prompts are stored, as data files are under their keys.
inline constexpr const char* kPrompts = "prompts";

// Where things lie in a prepared folder.
inline fs::path tokens_path(const fs::path& prepared, const std::string& key) {
  return prepared / (key + ".tokens");
}
inline fs::path text_files_path(const fs::path& prepared) { return prepared / "text"; }

// Checks the model's description and every row, and fills the task's output folder. It does not
// read weights.
v1::Summary prepare(const Task& task, Reporter& reporter, const std::stop_token& stop = {});

}  // namespace hone::data
