#pragma once

#include "worker/export/gguf_file.h"
#include "worker/export/merged_weights.h"

namespace hone::exports {

// Adds the weights of a model that has GGUF rules, under llama.cpp's names and in its layouts.
// `type` is that of the matrices. They are read when the file is written, so `weights` must outlive
// it.
void add_tensors(const MergedWeights& weights, GgufFile::Type type, GgufFile& file,
                 Reporter& reporter);

}  // namespace hone::exports
