// The jobs that use a model as it is: generation, chat and export.
#pragma once

#include <string>
#include <vector>

#include "common/base/error.h"
#include "hone/v1/job.pb.h"

namespace hone::spec {

// Whether the model's answers are all that the job is for.
inline bool only_answers(const v1::Job& job) {
  return job.kind() == v1::Job::GENERATE || job.kind() == v1::Job::CHAT;
}
inline bool only_uses_model(const v1::Job& job) {
  return only_answers(job) || job.kind() == v1::Job::EXPORT;
}

// The share of `resolve` that concerns these.
void resolve_use(v1::Job& job, Problems& problems, std::vector<std::string>& notices);

// Of all that is asked but the rows.
void check_sampling(const v1::Generation& generation, Problems& problems);

// The keys that mean something to such a job.
std::vector<std::string> keys_of(v1::Job::Kind kind);
// Those that a generation also takes for a file of rows.
std::vector<std::string> keys_of_file();
inline constexpr const char* kPredictionsFile = "predictions.jsonl";

// The job whose result is this one's model; empty if there is none.
const std::string& source_job(const v1::Job& job);

}  // namespace hone::spec
