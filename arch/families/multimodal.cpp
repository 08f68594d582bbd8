#include "arch/families/multimodal.h"

namespace hone::arch {

Architecture describe_text_of(Fields& config, const Multimodal& family) {
  Json text = config.get("text_config", Json::object());
  if (!text.is_object()) refuse("config.json: text_config must be an object");
  text.emplace("model_type", family.text_type);
  Architecture model = parse_architecture(text);
  Stack& decoder = model.decoder();
  if (model.stacks.size() > 1 || decoder.path != "model" || model.gives_scores)
    refuse("config.json: text_config cannot be of the model_type {}", model.model_type);

  for (std::string& path : model.files.carried) {
    if (path.starts_with("model.")) path.insert(decoder.path.size(), ".language_model");
  }
  decoder.path = "model.language_model";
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
