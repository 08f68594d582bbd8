#include "common/formats/model_folder.h"

#include <regex>

#include "common/base/hash.h"
#include "common/base/json.h"
#include "common/base/proto_json.h"
#include "common/formats/tensor_files.h"

namespace hone {

const std::vector<std::string>& fixed_text_files() {
  static const std::vector<std::string> kNames = {"tokenizer.json",
                                                  "tokenizer_config.json",
                                                  "special_tokens_map.json",
                                                  "added_tokens.json",
                                                  "vocab.json",
                                                  "merges.txt",
                                                  "vocab.txt",
                                                  "tokenizer.model",
                                                  "spiece.model",
                                                  "sentencepiece.bpe.model",
                                                  "source.spm",
                                                  "target.spm",
                                                  "target_vocab.json",
                                                  "chat_template.jinja",
                                                  "chat_template.json",
                                                  "preprocessor_config.json",
                                                  "video_preprocessor_config.json",
                                                  "processor_config.json",
                                                  "generation_config.json"};
  return kNames;
}

std::vector<std::string> text_file_names(const fs::path& folder) {
  std::vector<std::string> names = fixed_text_files();
  for (const fs::path& file : list_folder(folder / kTemplatesFolder)) {
    if (file.extension() == ".jinja") names.push_back(kTemplatesFolder / file.filename());
  }
  return names;
}

std::vector<std::string> description_file_names(const fs::path& folder) {
  std::vector<std::string> names = text_file_names(folder);
  names.insert(names.end(), kConfigFiles.begin(), kConfigFiles.end());
  return names;
}

bool is_description_file(const std::string& path) {
  return std::ranges::count(fixed_text_files(), path) > 0 ||
         std::ranges::count(kConfigFiles, path) > 0 ||
         (fs::path(path).parent_path() == kTemplatesFolder && path.ends_with(".jinja"));
}

bool is_weight_file(const std::string& path, const std::string& stem) {
  static const std::regex kEnding(kWeightEnding);
  return path.starts_with(stem) && std::regex_match(path.substr(stem.size()), kEnding);
}

bool is_part_of_a_result(const std::string& path) {
  return path == kTemplatesFolder || is_description_file(path) ||
         is_weight_file(path, kModelStem) || is_weight_file(path, kAdapterStem) ||
         std::ranges::count(kFigureFiles, path) > 0;
}

bool is_file_of_base(const std::string& path) {
  return path == "config.json" || is_weight_file(path, kModelStem) ||
         is_weight_file(path, "pytorch_model");
}

std::vector<std::string> weight_file_names(const fs::path& folder, const std::string& stem) {
  std::vector<std::string> names = shard_names(folder, stem);
  for (const std::string& entry : weight_entry_names(folder, stem)) {
    if (!fs::exists(folder / entry)) continue;
    if (entry != names.front()) names.push_back(entry);
    break;
  }
  return names;
}

bool has_adapter(const fs::path& folder) { return fs::exists(folder / "adapter_config.json"); }

bool has_model(const fs::path& folder) {
  return fs::exists(folder / "config.json") &&
         std::ranges::any_of(weight_entry_names(folder, kModelStem),
                             [&](const std::string& name) { return fs::exists(folder / name); });
}

std::string config_fingerprint(const fs::path& folder) {
  auto config = parse_object<nlohmann::json>(read_file(folder / "config.json"), "config.json");
  for (const char* key : {"transformers_version", "_name_or_path", "use_cache"}) config.erase(key);
  // The hash of the weights covers the towers, wherever they are from. The image's place follows
  // the rows.
  for (const char* key : {kTowerConfigsKey, "mm_vision_tower_aux_list", "image_position"})
    config.erase(key);
  return sha256(config.dump());
}

std::optional<internal::TrainingBase> read_training_base(const fs::path& adapter) {
  if (!fs::exists(adapter / kTrainingBaseFile)) return std::nullopt;
  internal::TrainingBase base;
  read_message(adapter / kTrainingBaseFile, base);
  return base;
}

void use_base_of_adapter(const fs::path& folder, v1::JobSpec& spec) {
  Fields config(read_json(folder / "adapter_config.json"), "adapter_config.json");
  spec.set_adapter_name_or_path(spec.model_name_or_path());
  if (has_model(folder)) return;
  spec.set_model_name_or_path(config.require<std::string>("base_model_name_or_path"));
  spec.set_model_revision(config.get<std::string>("revision", "main"));
}

bool is_repository_id(const std::string& text) {
  static const std::regex kForm(R"((\w[\w.-]*/)?\w[\w.-]*)");
  return text.size() < 200 && text.find("--") == std::string::npos && std::regex_match(text, kForm);
}

}  // namespace hone
