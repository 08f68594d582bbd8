#pragma once

#include <stop_token>

#include "data/examples/row_tokenizer.h"
#include "data/images/pack.h"
#include "data/prepare/prepare.h"
#include "data/prepare/report.h"
#include "hone/internal/task.pb.h"

namespace hone::data {

// Adds a row's images to the pack, and gives its ids their numbers there.
void pack_images(EncodedRow& row, ImagePackWriter& pack);

// Refuses a prompt that leaves no room for an answer, and a row to score that is too long.
void check_room(const TokenizedRow& row, Reading reading, std::int64_t max_length);

// Reads every row of the task's data files, on several threads and in flat memory, and writes each
// part's tokens to the task's output folder. Bad rows and files are reported, not thrown.
// `head` is a classifier's, as the job found it.
DataReport tokenise_rows(const internal::Task& task, const RowTokenizer& encoder,
                         ImagePackWriter& images, const std::optional<arch::ScoreHead>& head,
                         std::int64_t max_length, const Fetch& fetch);

}  // namespace hone::data
