// A job's result file, which is its log's figures as CSV. It is made when it is asked for.
#pragma once

#include "common/base/json.h"
#include "server/service/job_queue.h"

namespace hone::server::http {

inline constexpr const char* kResultPrefix = "file-result-";

// A line for each step that was logged or evaluated, and still counts.
std::string metrics_as_csv(const JobQueue& queue, JobId id);

// Those of a logged step, or of an evaluation, under OpenAI's names.
Json metrics_under_openai_names(const v1::Event& event);

}  // namespace hone::server::http
