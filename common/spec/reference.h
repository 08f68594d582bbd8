// The job keys described for people, from the comments in job_spec.proto.
#pragma once

#include <string>

namespace hone::spec {

std::string help_text();
// The Markdown of docs/job-keys.md.
std::string reference_page();

}  // namespace hone::spec
