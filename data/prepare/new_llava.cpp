#include "data/prepare/new_llava.h"

#include "arch/architecture.h"
#include "arch/families/families.h"
#include "arch/families/towers.h"
#include "data/chat/text_files.h"
#include "data/images/processor.h"
#include "data/rows/image_references.h"
#include "data/tokenizers/tokenizer.h"

namespace hone::data {
namespace {

constexpr const char* kProcessorClass = "LlavaProcessor";
// Rows are added up to a multiple that suits the matrix units.
constexpr std::int64_t kRowMultiple = 64;

// transformers takes a LLaVA's tokenizer as it is stored, so what the language model's class makes
// of its files is written out. Returns the image's token.
std::int32_t write_tokenizer(const fs::path& folder, const arch::TokenizerRules& rules) {
  if (!has_tokenizer(folder)) refuse("vision_tower needs a language model that has a tokenizer");
  const std::string mark(kImageMark);
  const fs::path settings = folder / "tokenizer_config.json";
  Json extra = read_optional_json(settings).value("extra_special_tokens", Json());
  (extra.is_array() ? extra.emplace_back() : extra["image_token"]) = mark;
  edit_json(settings, {{"extra_special_tokens", extra}, {"processor_class", kProcessorClass}});

  const Tokenizer tokenizer(read_tokenizer(folder, rules));
  auto pipeline = nlohmann::json::parse(tokenizer.definition().pipeline);
  for (auto& token : pipeline["added_tokens"]) token["id"] = tokenizer.id_of(token["content"]);
  write_file(folder / "tokenizer.json", pipeline.dump());
  for (const auto& [role, text] : tokenizer.definition().named_tokens)
    edit_json(settings, {{role, text}});
  return tokenizer.id_of(mark);
}

}  // namespace

void describe_new_llava(const fs::path& language_model, const fs::path& tower, const fs::path& to) {
  const arch::Architecture language = arch::read_architecture(language_model);
  if (language.carries_towers || language.has_optional_towers)
    refuse("vision_tower starts a new LLaVA, and {} has a tower of its own", language.model_type);
  if (language.vision) refuse("vision_tower starts a new LLaVA, and the model is one already");
  write_text_files(language_model, language_model, {}, {}, to);
  const std::int32_t token = write_tokenizer(to, language.tokenizer);
  Json text = read_json(language_model / "config.json");
  if (token >= language.vocab_size())
    text["vocab_size"] = (token / kRowMultiple + 1) * kRowMultiple;

  const Json published = read_json(tower / "config.json");
  const std::optional<Json> vision = arch::clip_like_config(published);
  if (!vision)
    refuse("vision_tower must be a CLIP or SigLIP model, and this one is {}",
           Fields(published, "vision_tower: config.json").require<std::string>("model_type"));
  const bool has_class_token = (*vision)["model_type"] == "clip_vision_model";
  const char* strategy = has_class_token ? "default" : "full";
  Json config = {{"architectures", {"LlavaForConditionalGeneration"}},
                 {"model_type", "llava"},
                 {"image_token_index", token},
                 {"vision_feature_layer", -2},
                 {"vision_feature_select_strategy", strategy},
                 {"projector_hidden_act", "gelu"},
                 {"tie_word_embeddings", language.head.is_tied},
                 {"text_config", text},
                 {"vision_config", *vision}};
  const arch::Architecture model = arch::parse_architecture(config);
  config["image_seq_length"] = model.vision->tokens_a_tile;
  write_json(to / "config.json", config);

  write_json(to / "processor_config.json",
             {{"processor_class", kProcessorClass},
              {"image_token", kImageMark},
              {"patch_size", model.stacks.front().patch_input().patch_size},
              {"num_additional_image_tokens", has_class_token ? 1 : 0},
              {"vision_feature_select_strategy", strategy}});
  Json settings = read_image_settings(tower);
  if (settings.empty()) refuse("vision_tower has no preprocessor_config.json");
  settings.erase("feature_extractor_type");
  settings["image_processor_type"] =
      has_class_token ? "CLIPImageProcessor" : "SiglipImageProcessor";
  settings["processor_class"] = kProcessorClass;
  write_image_settings(to, settings);
}

}  // namespace hone::data
