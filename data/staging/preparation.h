// A preparation as a child process, which hone-worker and `hone check` both start, so that no file
// of a job can bring either down.
#pragma once

#include "data/staging/models.h"

namespace hone::data {

// The child's whole work. It finds each task's models, reports the task as `located`, and prepares
// a job that is PREPARING. It has limits::kPreparationBytes of memory.
void serve_preparations(Weights weights);

// For the parent, if the child has ended without a word, as Process::wait puts it. Refuses the job
// if that is its own doing, and otherwise throws Code::kInternal.
[[noreturn]] void fail_for_preparation(const std::string& end);

}  // namespace hone::data
