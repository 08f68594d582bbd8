#include "worker/model/weights/llava_names.h"

#include <array>

namespace hone::models {
namespace {

struct Start {
  std::string_view stored;
  std::string_view path;
};

// The first that fits counts, in either direction.
constexpr std::array kStarts = {Start{"language_model.model.", "model.language_model."},
                                Start{"language_model.lm_head.", "lm_head."},
                                Start{"vision_tower.vision_model.", "model.vision_tower."},
                                Start{"model.vision_tower.vision_model.", "model.vision_tower."},
                                Start{"vision_tower.", "model.vision_tower."},
                                Start{"multi_modal_projector.", "model.multi_modal_projector."},
                                Start{"image_newline", "model.image_newline"}};

std::string renamed(std::string name, std::string_view Start::* from,
                    std::string_view Start::* to) {
  for (const Start& start : kStarts) {
    if (name.starts_with(start.*from)) return name.replace(0, (start.*from).size(), start.*to);
  }
  return name;
}

std::string without(std::string_view start, const std::string& name) {
  return name.starts_with(start) ? name.substr(start.size()) : name;
}

}  // namespace

std::string path_in_llava(const std::string& stored) {
  return renamed(stored, &Start::stored, &Start::path);
}

std::string path_from_language_model(const std::string& stored) {
  if (stored.starts_with(arch::kHeadModule)) return stored;
  return fmt::format("{}.{}", arch::kLanguageModule, without("model.", stored));
}

std::optional<std::string> path_from_tower(const std::string& stored) {
  const std::string name = without("vision_model.", stored);
  for (const char* start : {"embeddings.", "pre_layrnorm.", "encoder.", "post_layernorm."}) {
    if (name.starts_with(start)) return fmt::format("{}.{}", arch::kTowerModule, name);
  }
  return std::nullopt;
}

std::string name_in_files(const arch::ModelConfig& config, const std::string& path) {
  return config.vision ? renamed(path, &Start::path, &Start::stored) : path;
}

}  // namespace hone::models
