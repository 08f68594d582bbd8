#pragma once

#include "common/base/files.h"

namespace hone::data {

// Writes all but the weights of a LLaVA that joins a language model and a CLIP or SigLIP model. The
// tokenizer gains `<image>`, and the embeddings a row for it, if they lack them.
void describe_new_llava(const fs::path& language_model, const fs::path& tower, const fs::path& to);

}  // namespace hone::data
