// A prepared job's training examples, as people and their programs read them.
#pragma once

#include <string>

#include "client/cli/dry_run.h"
#include "common/base/json.h"

namespace hone::cli {

// A JSON line of `input_ids` and `labels` for each, with `seq_lengths` where it packs several.
void dump_examples(const DryRun& run, const std::string& path);

// The first `count`. Each has its `place`, its `tokens`, and its `sequences`, which are lists of
// pieces with a `text` that is `learnt` or not.
Json shown_examples(const DryRun& run, std::size_t count);
void print_examples(const Json& shown);

}  // namespace hone::cli
