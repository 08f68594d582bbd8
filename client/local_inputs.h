#pragma once

#include <vector>

#include "client/client.h"

namespace hone::client {

// Whether the worker shares this machine's disk, and so needs no copy of a model. A check needs
// none of its weights.
enum class Models { kUpload, kUploadDescription, kReadInPlace };

// The job as its server will resolve it, and the notices of that. A `job:ID` is taken for an
// adapter if the other keys need one.
std::pair<v1::Job, std::vector<std::string>> resolve_ahead(const v1::Job& given);

// Finds the files on this machine that a job names, and refuses with all that are missing. Local
// folders get absolute paths in the spec, a file of a template or of settings is replaced by its
// text, and `hub_token: true` by this machine's token. A model at an absolute path that is not here
// is left to a worker's
// --model_root. The images of a generation lie beside `prompts_file`, or else in this folder.
std::vector<LocalInput> find_local_inputs(v1::Job& job, Models models,
                                          const fs::path& prompts_file = {});

}  // namespace hone::client
