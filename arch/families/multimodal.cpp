#include "arch/families/multimodal.h"

#include "arch/families/config_fields.h"

namespace hone::arch {

Architecture describe_text_of(Fields& config, const Multimodal& family) {
  Json text = config.get("text_config", Json::object());
  if (!text.is_object()) refuse("config.json: text_config must be an object");
  text.emplace("model_type", family.text_type);
  return beside_towers(parse_architecture(text), config, family);
}

Architecture beside_towers(Architecture text, Fields& config, const Multimodal& family) {
  Architecture model = std::move(text);
  Stack& decoder = model.decoder();
  if (model.stacks.size() > 1 || decoder.path != "model" || model.gives_scores)
    refuse("config.json: text_config cannot be of the model_type {}", model.model_type);

  for (std::string& path : model.files.carried) {
    if (path.starts_with("model.")) path.replace(0, decoder.path.size(), family.text_path);
  }
  decoder.path = family.text_path;
  decoder.path_alone.clear();
  for (const std::string& tower : family.towers) model.files.carried.push_back(tower + ".");
  if (family.has_llava_names) model.files.renames = llava_renames();
  model.files.nested_configs = {"text_config", "vision_config", "audio_config"};
  model.carries_towers = true;
  model.head.is_tied =
      config.get("tie_word_embeddings", family.ties_embeddings || model.head.is_tied);
  model.tokenizer.has_processor = true;
  return model;
}

void add_optional_tower(Architecture& model, const std::vector<Stack>& stacks,
                        const Vision& vision) {
  for (const Stack& stack : stacks) std::erase(model.files.carried, stack.path + ".");
  model.stacks.insert(model.stacks.begin(), stacks.begin(), stacks.end());
  model.files.leftovers.emplace_back("embeddings.position_ids");
  model.vision = vision;
  model.carries_towers = false;
  model.has_optional_towers = true;
}

Fields nested_config(Fields& config, const std::string& key) {
  const Json nested = config.get(key, Json::object());
  if (!nested.is_object()) refuse("config.json: {} must be an object", key);
  return {nested, "config.json: " + key};
}

std::int32_t read_image_token(Fields& config, const std::string& key, std::int64_t fallback) {
  const std::string older = key.substr(0, key.rfind("_id")) + "_index";
  return read_token(config, key, config.get(older, fallback), INT32_MAX);
}

std::vector<FileRules::Rename> llava_renames() {
  return {{"language_model.model.", "model.language_model."},
          {"language_model.lm_head.", "lm_head."},
          {"vision_tower.vision_model.", "model.vision_tower."},
          {"model.vision_tower.vision_model.", "model.vision_tower."},
          {"vision_tower.", "model.vision_tower."},
          {"multi_modal_projector.", "model.multi_modal_projector."},
          {"image_newline", "model.image_newline"}};
}

}  // namespace hone::arch
