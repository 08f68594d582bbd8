// Which files of a Hugging Face folder Hone uses. Only these are uploaded or downloaded.
#pragma once

#include <array>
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

// In a Cambrian's config.json: what Hone has read of each tower, and where it has it from.
inline constexpr const char* kTowerConfigsKey = "mm_vision_tower_aux_configs";
inline constexpr std::array kConfigFiles = {"config.json", "adapter_config.json", kTrainingBaseFile,
                                            kHeadConfigFile};
// What follows the stem in the name of a file of weights, or of their index.
inline constexpr const char* kWeightEnding =
    R"((-\d{1,9}-of-\d{1,9})?\.(safetensors|bin)(\.index\.json)?)";
// The other files of a result, but for its card.
inline constexpr std::array kFigureFiles = {"train_results.json", "eval_results.json",
                                            "predict_results.json", "trainer_state.json",
                                            "generated_predictions.txt"};

// Those of the next that are not in kTemplatesFolder.
const std::vector<std::string>& fixed_text_files();
// The files that a result takes over from `folder`: tokenizer, templates, processor and generation
// settings. It may lack any of them.
std::vector<std::string> text_file_names(const fs::path& folder);
// The files that describe a model or an adapter: those and the configs.
std::vector<std::string> description_file_names(const fs::path& folder);
// The files with the weights and their index, going by what `folder` holds.
std::vector<std::string> weight_file_names(const fs::path& folder, const std::string& stem);

// By its path within a folder that Hone wrote: whether the file is among the former, or among the
// latter.
bool is_description_file(const std::string& path);
bool is_weight_file(const std::string& path, const std::string& stem);
// Any of those, or one of kFigureFiles. Left beside a new result, it could be loaded in its place.
bool is_part_of_a_result(const std::string& path);
// What an adapter's folder has of its base, if it holds that too.
bool is_file_of_base(const std::string& path);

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
