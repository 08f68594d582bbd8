// Which files of a Hugging Face folder Hone uses. Only these are uploaded or downloaded.
#pragma once

#include <string>
#include <vector>

#include "common/files.h"
#include "hone/v1/job_spec.pb.h"

namespace hone {

// The files that a result takes over from its base: tokenizer, template, processor and generation
// settings.
const std::vector<std::string>& text_file_names();

// The files that describe a model or an adapter: those, the configs and the index of the shards.
// A folder may lack any of them.
std::vector<std::string> description_file_names();

// The files with the weights, going by what `folder` holds.
std::vector<std::string> weight_file_names(const fs::path& folder);
// Those to look for in a repository without safetensors. Once the folder has one, the above goes by
// it.
std::vector<std::string> pickled_file_names(const fs::path& folder);

// Whether the folder holds a PEFT adapter and no model.
bool is_adapter(const fs::path& folder);

// For a spec whose model is the adapter in `folder`: makes that the adapter, and its base the
// model.
void use_base_of_adapter(const fs::path& folder, v1::JobSpec& spec);

// Whether the text has the form of a Hub id: `name` or `owner/name`.
bool is_repository_id(const std::string& text);

}  // namespace hone
