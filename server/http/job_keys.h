// Jobs as HTTP gives them: job keys in JSON, in which files and tuned models have ids.
#pragma once

#include "common/spec/parse.h"
#include "server/http/route.h"

namespace hone::server::http {

inline constexpr const char* kFilePrefix = "file-";

// The name of a job's result, or of one of its checkpoints.
std::string tuned_model_name(const v1::Job& job, std::optional<std::int64_t> step = {});
// `job:ID` or `job:ID@STEP` for such a name, all of which must be its job's. Any other passes
// through.
std::string model_reference(const Call& call, const std::string& name);

// Sets each as a line of a job file would. Refuses those that only a client program could act on.
void set_keys(const Call& call, spec::Parsed& parsed, const Json& keys);

// Gives the job the files whose ids its data keys have.
void attach_files(const Call& call, v1::Job& job);

// The same for a request that a client repeats by itself, and otherwise new.
std::string request_id_of(const Request& request);

}  // namespace hone::server::http
