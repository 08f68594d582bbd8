// Finds a job's model, adapter and tower among its uploads, under the model root or on the Hub. It
// reads their configs, so a worker calls it only in a child process.
#pragma once

#include "common/hub/repository.h"
#include "common/tasks/task.h"

namespace hone::data {

// What the task may reach of the Hub. The reporter must outlive the result.
hub::Settings hub_settings(const Task& task, Reporter& reporter);

// Keeps a repository in the worker's own cache for as long as the result lives.
std::optional<File> hold_repository(const Task& task, const fs::path& repository);

// `hone check` fetches none of a model or a tower.
enum class Weights { kFetch, kLeaveOnTheHub };

// Fills in the task's `inputs` and `repositories`, and pins the Hub's in its summary if they were
// not yet. An adapter that is named as the model becomes the adapter of its base. The result holds
// the repositories.
std::vector<std::optional<File>> locate_models(Task& task, Weights weights, Reporter& reporter);

}  // namespace hone::data
