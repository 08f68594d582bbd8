// Checkpoints that hold a text model beside towers for images or sound. Hone trains the text model,
// and carries the rest into the result.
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
};

Architecture describe_text_of(Fields& config, const Multimodal& family);

// From LLaVA's names in files to the paths of transformers 5 and PEFT. Files are written with those
// older names, which every version and engine reads.
std::vector<FileRules::Rename> llava_renames();

}  // namespace hone::arch
