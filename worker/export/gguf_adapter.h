#pragma once

#include <string>

#include "worker/export/merged_weights.h"

namespace hone::exports {

// Writes the adapter alone, as llama.cpp's `--lora` takes it beside a GGUF file of its base.
// Refuses one that has more than low-rank terms of linear layers.
void write_gguf_adapter(const MergedWeights& weights, const std::string& type,
                        const fs::path& path);

}  // namespace hone::exports
