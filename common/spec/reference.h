// The job keys described for people, from the comments in job_spec.proto.
#pragma once

#include <string>

#include "common/base/json.h"
#include "common/spec/keys.h"

namespace hone::spec {

std::string help_text();
// The Markdown of docs/job-keys.md.
std::string reference_page();

// For a form: each key's name, group, type, default, choices and meaning.
Json describe_keys();

// A key's meaning, as lines of comment for a job file.
std::string yaml_comment(const Field& field);
// `key: value`, as one line of a job file.
std::string yaml_line(const v1::JobSpec& spec, const Field& field);

}  // namespace hone::spec
