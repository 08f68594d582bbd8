// A model as llama.cpp reads it, by the GGUF rules in its description.
#pragma once

#include "worker/export/merged_weights.h"

namespace hone::exports {

// `text` is the folder with its tokenizer. `type` is that of the matrices: f32, f16, bf16 or q8_0.
// Refuses a model whose mathematics llama.cpp would change.
void write_gguf(const MergedWeights& weights, const fs::path& text, const std::string& type,
                const fs::path& path, Reporter& reporter);

}  // namespace hone::exports
