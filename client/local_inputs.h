#pragma once

#include <vector>

#include "client/client.h"

namespace hone::client {

// Whether the worker shares this machine's disk, and so needs no copy of a model.
enum class Models { kUpload, kReadInPlace };

// Finds the files on this machine that a job names, and refuses with all that are missing. Local
// folders get absolute paths in the spec, a file of a template or of settings is replaced by its
// text, and `hub_token: true` by this machine's token. A model at an absolute path that is not here
// is left to a worker's
// --model_root. The images of a generation lie beside `prompts_file`, or else in this folder.
std::vector<LocalInput> find_local_inputs(v1::Job& job, Models models,
                                          const fs::path& prompts_file = {});

}  // namespace hone::client
