#pragma once

#include <stop_token>

#include "data/prepare/image_placer.h"
#include "data/prepare/prepare.h"
#include "data/prepare/report.h"
#include "hone/internal/task.pb.h"

namespace hone::data {

// Refuses a prompt that leaves no room for an answer, and a row to score that is too long.
void check_room(const TokenizedRow& row, Reading reading, std::int64_t max_length);

// Reads every row of the task's data files, on several threads and in flat memory, and writes each
// part's tokens to the task's output folder. Bad rows and files are reported, not thrown.
// `images` is null for a model that sees none. `head` is a classifier's, as the job found it.
DataReport tokenise_rows(const internal::Task& task, const RowTokenizer& encoder,
                         ImagePlacer* images, const std::optional<arch::ScoreHead>& head,
                         std::int64_t max_length, const Fetch& fetch);

}  // namespace hone::data
