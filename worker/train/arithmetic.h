// What decides a job's rounding: its device, its dtype, its layout and, on a CPU, its threads.
#pragma once

#include "common/checkpoint_folder.h"
#include "worker/train/job_model.h"

namespace hone::train {

using Arithmetic = ResumeState::Arithmetic;

// Plans them, and sets the number of threads. A job that resumes takes over its checkpoint's, so
// that it ends with the same bytes; the log says so if it cannot.
Arithmetic settle_arithmetic(const Task& task, const JobModel& model, const Compute& compute,
                             Reporter& reporter);

inline shapes::Layout layout_of(const Arithmetic& arithmetic) {
  return {arithmetic.tokens_per_pass(), arithmetic.rows_per_head_chunk(), arithmetic.recompute()};
}

}  // namespace hone::train
