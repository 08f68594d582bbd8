#include "common/model_folder.h"

#include <regex>

#include "common/json.h"
#include "common/tensor_files.h"

namespace hone {
namespace {

std::string stem_of(const fs::path& folder) {
  return is_adapter(folder) ? "adapter_model" : "model";
}

}  // namespace

const std::vector<std::string>& text_file_names() {
  static const std::vector<std::string> kNames = {"tokenizer.json",
                                                  "tokenizer_config.json",
                                                  "special_tokens_map.json",
                                                  "added_tokens.json",
                                                  "vocab.json",
                                                  "merges.txt",
                                                  "tokenizer.model",
                                                  "spiece.model",
                                                  "sentencepiece.bpe.model",
                                                  "source.spm",
                                                  "target.spm",
                                                  "target_vocab.json",
                                                  "chat_template.jinja",
                                                  "chat_template.json",
                                                  "preprocessor_config.json",
                                                  "processor_config.json",
                                                  "generation_config.json"};
  return kNames;
}

std::vector<std::string> description_file_names() {
  std::vector<std::string> names = text_file_names();
  names.insert(names.end(), {"config.json", "adapter_config.json", "model.safetensors.index.json"});
  return names;
}

std::vector<std::string> weight_file_names(const fs::path& folder) {
  std::vector<std::string> names = shard_names(folder, stem_of(folder));
  const std::string index = pickled_file_names(folder).front();
  if (names.front().ends_with(".bin") && fs::exists(folder / index)) names.push_back(index);
  return names;
}

std::vector<std::string> pickled_file_names(const fs::path& folder) {
  const std::string name = pickled_name(stem_of(folder));
  return {name + ".index.json", name};
}

bool is_adapter(const fs::path& folder) {
  return fs::exists(folder / "adapter_config.json") && !fs::exists(folder / "config.json");
}

void use_base_of_adapter(const fs::path& folder, v1::JobSpec& spec) {
  Fields config(read_json(folder / "adapter_config.json"), "adapter_config.json");
  spec.set_adapter_name_or_path(spec.model_name_or_path());
  spec.set_model_name_or_path(config.require<std::string>("base_model_name_or_path"));
  spec.set_model_revision(config.get<std::string>("revision", "main"));
}

bool is_repository_id(const std::string& text) {
  static const std::regex kForm(R"((\w[\w.-]*/)?\w[\w.-]*)");
  return text.size() < 200 && text.find("--") == std::string::npos && std::regex_match(text, kForm);
}

}  // namespace hone
