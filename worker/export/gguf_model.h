// A model as llama.cpp reads it, by the GGUF rules in its description.
#pragma once

#include "worker/export/gguf_file.h"
#include "worker/export/merged_weights.h"

namespace hone::exports {

// Of f32, f16, bf16 or q8_0.
GgufType gguf_type_named(const std::string& type);

// With the settings that a model's file and an adapter's share. Refuses a model that llama.cpp
// lacks.
GgufFile begin_gguf(const arch::Architecture& model, const std::string& type);

// `text` is the folder with its tokenizer. `type` is that of the matrices: one of those, or q4_k_m.
// Refuses a model whose mathematics llama.cpp would change.
void write_gguf(const MergedWeights& weights, const fs::path& text, const std::string& type,
                const fs::path& path, Reporter& reporter);

}  // namespace hone::exports
