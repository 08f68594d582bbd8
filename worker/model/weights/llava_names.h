// LLaVA's tensors have other names in files than in transformers 5, whose paths Hone's parameters
// and PEFT's adapters carry.
#pragma once

#include <optional>
#include <string>

#include "arch/architecture.h"

namespace hone::models {

// Of a name in either layout of a LLaVA's files.
std::string path_in_llava(const std::string& stored);
// Of a name in the files that a new LLaVA is made from. A tower's have much that it does not take.
std::string path_from_language_model(const std::string& stored);
std::optional<std::string> path_from_tower(const std::string& stored);

// For any model. A LLaVA is written in the older layout, which every version and engine reads.
std::string name_in_files(const arch::ModelConfig& config, const std::string& path);

}  // namespace hone::models
