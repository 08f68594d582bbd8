#include "common/spec/job_reference.h"

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>

#include "common/spec/resolve.h"

namespace hone::spec {

std::optional<JobReference> JobReference::parse(const std::string& text) {
  constexpr std::string_view kScheme = "job:";
  if (!text.starts_with(kScheme)) return std::nullopt;
  JobReference reference{text.substr(kScheme.size())};
  const std::size_t at = reference.job.rfind('@');
  if (std::int64_t step = 0;
      at != std::string::npos && absl::SimpleAtoi(reference.job.substr(at + 1), &step))
    reference = {reference.job.substr(0, at), step};
  if (reference.job.empty()) refuse("'{}' names no job; write job:12 or job:12@500", text);
  return reference;
}

std::string JobReference::text() const {
  return step ? fmt::format("job:{}@{}", job, *step) : "job:" + job;
}

std::optional<JobReference> first_job_reference(const v1::Job& job) {
  if (const std::string& name = source_job(job); !name.empty())
    return JobReference::parse("job:" + std::string(absl::StripPrefix(name, "jobs/")));
  for (const auto& [key, name] : named_models(job.spec())) {
    if (auto reference = JobReference::parse(name)) return reference;
  }
  return JobReference::parse(job.spec().resume_from_checkpoint());
}

}  // namespace hone::spec
