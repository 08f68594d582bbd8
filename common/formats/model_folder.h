// Which files of a Hugging Face folder Hone uses. Only these are uploaded or downloaded.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/files.h"
#include "hone/internal/checkpoint.pb.h"
#include "hone/v1/job_spec.pb.h"

namespace hone {

inline constexpr const char* kModelStem = "model";
inline constexpr const char* kAdapterStem = "adapter_model";
// It holds the chat templates beside the default one, each as NAME.jinja.
inline constexpr const char* kTemplatesFolder = "additional_chat_templates";
inline constexpr const char* kTrainingBaseFile = "training_base.json";
// Beside an adapter that gives scores: what its base's config.json must also say.
inline constexpr const char* kHeadConfigFile = "head_config.json";

// The files that a result takes over from `folder`: tokenizer, templates, processor and generation
// settings. It may lack any of them.
std::vector<std::string> text_file_names(const fs::path& folder);
// The files that describe a model or an adapter: those and the configs.
std::vector<std::string> description_file_names(const fs::path& folder);
// The files with the weights and their index, going by what `folder` holds.
std::vector<std::string> weight_file_names(const fs::path& folder, const std::string& stem);

// A folder may hold both, and then the adapter applies to the model, as in transformers. A
// config.json without weights, which Axolotl saves beside an adapter, is no model.
bool has_adapter(const fs::path& folder);
bool has_model(const fs::path& folder);

// The hash of its config.json, without the keys that say only how and by what it was saved.
std::string config_fingerprint(const fs::path& folder);

// Nothing for an adapter that Hone did not train.
std::optional<internal::TrainingBase> read_training_base(const fs::path& adapter);

// For a spec whose model is a `folder` with an adapter: makes that the adapter, and its base the
// model.
void use_base_of_adapter(const fs::path& folder, v1::JobSpec& spec);

// Whether the text has the form of a Hub id: `name` or `owner/name`.
bool is_repository_id(const std::string& text);

}  // namespace hone
