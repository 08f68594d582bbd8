// Checkpoints that hold a text model beside towers for images or sound. A job without images trains
// the text model, and carries the rest into its result.
#pragma once

#include "arch/families/config_fields.h"

namespace hone::arch {

struct Multimodal {
  // Of a `text_config` that names none.
  const char* text_type;
  bool ties_embeddings;
  // The paths of the towers and what belongs to them.
  std::vector<std::string> towers;
  // Files have LLaVA's names, in which the text model is `language_model.model`.
  bool has_llava_names = false;
  const char* text_path = "model.language_model";
};

// All its towers are carried.
Architecture describe_text_of(Fields& config, const Multimodal& family);
// The same for a text model that is no family by itself.
Architecture beside_towers(Architecture text, Fields& config, const Multimodal& family);
// Has a tower and its projectors run, in place of being carried.
void add_optional_tower(Architecture& model, const std::vector<Stack>& stacks,
                        const Vision& vision);

// A config within the config, or an empty one.
Fields nested_config(Fields& config, const std::string& key);
// An id that the text model need not have a row for.
std::int32_t read_image_token(Fields& config, const std::string& key, std::int64_t fallback);

// From LLaVA's names in files to the paths of transformers 5 and PEFT. Files are written with those
// older names, which every version and engine reads.
std::vector<FileRules::Rename> llava_renames();

}  // namespace hone::arch
