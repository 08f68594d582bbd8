// The model that a job trains, whose head may follow from the job's rows.
#pragma once

#include "arch/architecture.h"
#include "common/tasks/task.h"
#include "data/prepare/report.h"

namespace hone::data {

// Until `settle_head` has run, a head of scores has the labels that the job found.
arch::Architecture read_job_model(const Task& task);
// For the preparation: whether that model has its optional towers, or only carries them.
void set_runs_towers(const Task& task, bool runs);

// For a method that learns scores: leaves the head's config with the preparation. It also gives the
// tokenizer in `text_files` the padding token by which transformers finds a row's end.
void settle_head(const Task& task, const DataReport& report, const fs::path& text_files);

}  // namespace hone::data
