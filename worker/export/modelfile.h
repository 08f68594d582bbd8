#pragma once

#include <string>

#include "arch/architecture.h"
#include "common/tasks/task.h"

namespace hone::exports {

// Ollama's Modelfile for a `model.gguf` beside it, whose tokenizer is in `text`. Ollama reads no
// Jinja, so the chat template becomes one of Go's that writes plain conversations alike.
std::string make_modelfile(const fs::path& text, const arch::Architecture& model,
                           Reporter& reporter);

}  // namespace hone::exports
