#pragma once

#include "arch/architecture.h"
#include "common/tasks/task.h"
#include "worker/export/gguf_file.h"

namespace hone::exports {

// Adds the tokenizer of a folder, with a token for each row of the embeddings, and its chat
// template and stop tokens. Refuses one that llama.cpp would split text otherwise with.
void describe_vocabulary(const fs::path& folder, const arch::Architecture& config, GgufFile& file,
                         Reporter& reporter);

}  // namespace hone::exports
