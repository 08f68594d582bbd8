// `job:ID` and `job:ID@STEP`, which stand for what a job has left on its server.
#pragma once

#include <optional>
#include <string>

#include "hone/v1/job.pb.h"

namespace hone::spec {

struct JobReference {
  // An id or a run's name.
  std::string job;
  // Unset for the result.
  std::optional<std::int64_t> step;

  // Nothing for text that does not begin with `job:`.
  static std::optional<JobReference> parse(const std::string& text);
  std::string text() const;
};

// The first that the job names, in a key or as its `source_job`; only a server can run it then.
std::optional<JobReference> first_job_reference(const v1::Job& job);

}  // namespace hone::spec
