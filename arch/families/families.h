// From a model's config.json to its description.
#pragma once

#include <filesystem>
#include <map>

#include "arch/architecture.h"

namespace hone::arch {

struct Family {
  // Which published models have it.
  const char* models;
  // As in list.inc, with its `model_type`.
  Json example;
  Architecture (*describe)(Fields& config);
};

// By `model_type`.
const std::map<std::string, Family>& families();
// The page docs/families.md, in Markdown.
std::string families_page();

// Takes configs as transformers 4 and 5 write them. Refuses an unknown family, and by name any
// setting whose mathematics Hone lacks.
Architecture parse_architecture(const Json& config);

// The same for a model's folder. An adapter that holds resized embeddings or new tokens' rows
// decides the size of the vocabulary, and one that gives scores its labels. With `head_config`, as
// ScoreHead::settings has it, the model gives those scores whatever its files say.
Architecture read_architecture(const std::filesystem::path& folder,
                               const std::optional<std::filesystem::path>& adapter = {},
                               const std::optional<Json>& head_config = {});

// Each gives a setting that the config leaves out the default that transformers gives it.
#define FAMILY(name, ...) Architecture describe_##name(Fields& config);
#include "arch/families/list.inc"
#undef FAMILY

// The original LLaVA repository's configs pose as Llama's. Refuses one, and names its twin.
void refuse_original_llava(Fields& config);

}  // namespace hone::arch
