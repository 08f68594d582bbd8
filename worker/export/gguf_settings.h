#pragma once

#include "arch/architecture.h"
#include "common/tasks/task.h"
#include "worker/export/gguf_file.h"

namespace hone::exports {

// Adds the sizes, windows and RoPE of a model that has GGUF rules. Refuses those that llama.cpp
// would run otherwise.
void describe_settings(const arch::Architecture& model, GgufFile& file, Reporter& reporter);

}  // namespace hone::exports
