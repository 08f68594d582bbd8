// From a model's config.json to its description.
#pragma once

#include <filesystem>

#include "arch/architecture.h"

namespace hone::arch {

// The values of `model_type` that Hone knows.
std::vector<std::string> model_types();

// Takes configs as transformers 4 and 5 write them. Refuses an unknown family, and by name any
// setting whose mathematics Hone lacks.
Architecture parse_architecture(const Json& config);

// The same for a model's folder. An adapter that holds resized embeddings decides the size of the
// vocabulary.
Architecture read_architecture(const std::filesystem::path& folder,
                               const std::optional<std::filesystem::path>& adapter = {});

// Each gives a setting that the config leaves out the default that transformers gives it.
#define FAMILY(name) Architecture describe_##name(Fields& config);
#include "arch/families/list.inc"
#undef FAMILY

// The original LLaVA repository's configs pose as Llama's. Refuses one, and names its twin.
void refuse_original_llava(Fields& config);

}  // namespace hone::arch
