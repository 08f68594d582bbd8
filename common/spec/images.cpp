#include "common/spec/images.h"

#include <map>

#include "common/spec/adapters.h"
#include "common/spec/job_reference.h"
#include "common/spec/keys.h"
#include "common/spec/resolve.h"

namespace hone::spec {
namespace {

constexpr int kMostTowers = 8;

std::vector<std::string> those_set(const v1::JobSpec& spec,
                                   std::initializer_list<const char*> keys) {
  std::vector<std::string> found;
  for (const char* key : keys) {
    if (is_set(spec, *find_field(key))) found.emplace_back(key);
  }
  return found;
}

void check_towers(const v1::JobSpec& spec, Problems& problems) {
  const auto& towers = spec.vision_tower_aux_list();
  if (spec.has_vision_tower() && !towers.empty())
    problems.add("vision_tower starts a LLaVA, and {} a Cambrian; give one", kTowersKey);
  if (towers.size() > kMostTowers)
    problems.add("{} has {} towers, and the limit is {}", kTowersKey, towers.size(), kMostTowers);
  for (const std::string& name : towers) {
    if (name.empty() || JobReference::parse(name))
      problems.add("{}: '{}' is neither a folder nor a Hub id", kTowersKey, name);
  }
}

void resolve_version(v1::JobSpec& spec, Problems& problems) {
  static const std::map<std::string, std::string> kTemplates = {
      {"llama_v3", "cambrian_llama3"},
      {"llama_3", "cambrian_llama3"},
      {"v1", "cambrian_vicuna"},
      {"vicuna_v1", "cambrian_vicuna"},
      {"chatml_direct", "cambrian_chatml"},
      {"phi3", "cambrian_phi3"}};
  if (!spec.has_version() || !kTemplates.contains(spec.version())) return;
  if (spec.has_chat_template())
    problems.add("version and chat_template each choose the template; give one");
  spec.set_chat_template(kTemplates.at(spec.version()));
  spec.clear_version();
}

}  // namespace

void resolve_images(v1::JobSpec& spec, Problems& problems, std::vector<std::string>& notices) {
  if (spec.has_unfreeze_mm_vision_tower()) {
    if (spec.has_freeze_vision_tower() &&
        spec.freeze_vision_tower() == spec.unfreeze_mm_vision_tower())
      problems.add("unfreeze_mm_vision_tower contradicts freeze_vision_tower");
    spec.set_freeze_vision_tower(!spec.unfreeze_mm_vision_tower());
    spec.clear_unfreeze_mm_vision_tower();
  }
  check_towers(spec, problems);
  resolve_version(spec, problems);
  if (spec.freeze_language_model() && uses_lora(spec))
    problems.add("freeze_language_model contradicts LoRA, which adapts the language model");
  if (spec.has_vision_tower() && (uses_lora(spec) || !trains(spec))) {
    problems.add(
        "vision_tower starts a new model, which has no folder yet for an adapter or a "
        "measurement to refer to: train its projector first, with freeze_language_model");
  }
  const auto rates =
      those_set(spec, {"mm_projector_lr", "mm_vision_sampler_lr", "vision_tower_lr"});
  if (!rates.empty() && spec.learning_rate() == 0)
    problems.add("{} would follow the schedule of learning_rate, which is 0",
                 fmt::join(rates, " and "));
  if (spec.has_min_pixels() && spec.has_max_pixels() && spec.min_pixels() > spec.max_pixels())
    problems.add("min_pixels is more than max_pixels");
  if (spec.has_vision_tower_lr() && spec.freeze_vision_tower() && !spec.has_adapter_name_or_path())
    notices.emplace_back("vision_tower_lr has no effect: freeze_vision_tower is true");
  if (spec.has_freeze_vision_tower() && spec.has_adapter_name_or_path())
    notices.emplace_back(
        "freeze_vision_tower has no effect: the adapter's config says what is trained");
}

std::vector<std::string> cambrian_keys_in(const v1::JobSpec& spec) {
  return those_set(
      spec, {kTowersKey, "vision_tower_aux_token_len_list", "image_token_len", "num_query_group",
             "query_num_list", "vision_hidden_size", "connector_depth", "connector_only",
             "num_of_vision_sampler_layers", "start_of_vision_sampler_layers",
             "stride_of_vision_sampler_layers", "mm_vision_select_layer", "mm_vision_sampler_lr",
             "mm_projector_type", kConnectorKey});
}

std::vector<std::string> image_keys_in(const v1::JobSpec& spec) {
  std::vector<std::string> keys = those_set(
      spec, {kImagesKey, "image_aspect_ratio", "min_pixels", "max_pixels", "max_soft_tokens",
             "image_longest_edge", "do_image_splitting", "mm_projector_lr", "vision_tower_lr"});
  if (spec.freeze_language_model()) keys.emplace_back("freeze_language_model");
  if (!spec.freeze_vision_tower()) keys.emplace_back("freeze_vision_tower");
  return keys;
}

}  // namespace hone::spec
