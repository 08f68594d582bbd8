// The training examples in a preparation's output folder, as people and their programs read them.
#pragma once

#include <string>

#include "common/base/json.h"
#include "common/tasks/task.h"

namespace hone::data {

// A JSON line of `input_ids` and `labels` for each, with `seq_lengths` where it packs several.
void dump_examples(const Task& task, const std::string& path);

// The first `count`. Each has its `place`, its `tokens`, and its `sequences`, which are lists of
// pieces with a `text` that is `learnt` or not.
Json shown_examples(const Task& task, std::size_t count);

}  // namespace hone::data
