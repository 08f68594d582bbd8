#pragma once

#include "common/tasks/task.h"

namespace hone::data {

// Whether the job's model is a Cambrian, or is to become one.
bool is_cambrian(const Task& task);
// It is only the language model of a new LLaVA or Cambrian.
bool starts_new_model(const Task& task);

// The towers that the job takes from other folders, by their numbers: those of a new Cambrian, and
// those that a Cambrian's files lack. `model` has its config.
std::map<std::size_t, std::string> outside_towers(const v1::JobSpec& spec, const fs::path& model);

// Writes all but the weights to the task's `made_description`, with what each tower's own files
// say. The summary has the towers' commits.
void describe_cambrian(const Task& task, Reporter& reporter);

// The original looks for an image where its config says. This gives it the place of the first one
// among the training examples, once those are written.
void note_image_position(const Task& task);

}  // namespace hone::data
