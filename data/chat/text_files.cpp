#include "data/chat/text_files.h"

#include <algorithm>

#include "common/base/json.h"
#include "common/formats/model_folder.h"
#include "data/chat/chat_template.h"
#include "data/tokenizers/tokenizer.h"

namespace hone::data {
namespace {

// Without a file of their own, a model's generation settings are in its config, or else in that of
// its text model.
Json generation_settings_of(const fs::path& model) {
  if (fs::exists(model / kGenerationFile)) return read_json(model / kGenerationFile);
  Fields config(read_json(model / "config.json"), "config.json");
  Fields text(config.get("text_config", Json::object()), "config.json: text_config");
  Json settings = Json::object();
  for (const char* key : {"bos_token_id",
                          "eos_token_id",
                          "pad_token_id",
                          "decoder_start_token_id",
                          "forced_bos_token_id",
                          "forced_eos_token_id",
                          "num_beams",
                          "max_length",
                          "min_length",
                          "length_penalty",
                          "early_stopping",
                          "no_repeat_ngram_size",
                          "repetition_penalty",
                          "bad_words_ids",
                          "max_new_tokens",
                          "min_new_tokens",
                          "renormalize_logits",
                          "suppress_tokens",
                          "begin_suppress_tokens",
                          "num_beam_groups",
                          "encoder_no_repeat_ngram_size",
                          "encoder_repetition_penalty",
                          "exponential_decay_length_penalty"}) {
    for (Fields* source : {&text, &config}) {
      if (const auto value = source->find<Json>(key)) settings[key] = *value;
    }
  }
  return settings;
}

}  // namespace

void edit_json(const fs::path& file, const Json& patch) {
  Json json = read_optional_json(file);
  json.merge_patch(patch);
  write_json(file, json);
}

void set_templates(const fs::path& folder, const std::map<std::string, std::string>& templates) {
  for (const char* name : {"tokenizer_config.json", "processor_config.json"}) {
    if (fs::exists(folder / name)) edit_json(folder / name, {{"chat_template", nullptr}});
  }
  for (const char* name : {"chat_template.json", "chat_template.jinja"}) fs::remove(folder / name);
  fs::remove_all(folder / kTemplatesFolder);
  for (const auto& [name, source] : templates) {
    write_file(name == kDefaultTemplate
                   ? folder / "chat_template.jinja"
                   : folder / kTemplatesFolder / checked_relative(name + ".jinja"),
               source);
  }
}

void set_end_token(const fs::path& folder, const std::string& token) {
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"})
    edit_json(folder / name, {{"eos_token", token}});
}

bool end_at_turns(const fs::path& folder, const arch::TokenizerRules& rules,
                  std::int32_t end_of_turn) {
  const Tokenizer tokenizer(read_tokenizer(folder, rules));
  const auto& named = tokenizer.definition().named_tokens;
  const std::string token = tokenizer.decode({&end_of_turn, 1}, /*keep_special_tokens=*/true);
  const std::string earlier = named.contains("eos_token") ? named.at("eos_token") : "";
  if (token == earlier) return false;
  set_end_token(folder, token);
  auto templates = tokenizer.definition().chat_templates;
  for (auto& [name, source] : templates) source = with_variable(source, "eos_token", earlier);
  if (templates != tokenizer.definition().chat_templates) set_templates(folder, templates);
  return true;
}

bool write_text_files(const fs::path& from, const fs::path& model, const v1::JobSpec& spec,
                      const std::vector<std::int32_t>& end_tokens, const fs::path& to) {
  for (const std::string& name : text_file_names(from)) {
    // An adapter is often saved with its tokenizer, but not the rest of its processor.
    const bool falls_back = name.find("processor") != std::string::npos && !fs::exists(from / name);
    const fs::path file = (falls_back ? model : from) / name;
    if (fs::exists(file)) write_file(to / name, read_file(file));
  }
  // An adapter's folder has no config.json to name it.
  if (const std::string name = tokenizer_class(from); name != tokenizer_class(to))
    edit_json(to / "tokenizer_config.json", {{"tokenizer_class", name}});
  // The code that it names is not taken over.
  if (read_optional_json(to / "tokenizer_config.json").contains("auto_map"))
    edit_json(to / "tokenizer_config.json", {{"auto_map", nullptr}});
  if (spec.has_chat_template()) set_templates(to, chosen_templates(spec.chat_template()));
  if (spec.has_eos_token()) set_end_token(to, spec.eos_token());

  if (!fs::exists(to / kGenerationFile))
    write_json(to / kGenerationFile, generation_settings_of(model));
  return add_stop_tokens(to, end_tokens);
}

bool add_stop_tokens(const fs::path& folder, std::span<const std::int32_t> tokens) {
  std::vector<std::int32_t> stops = read_stop_tokens(folder);
  const std::size_t known = stops.size();
  for (const std::int32_t id : tokens) {
    if (std::ranges::count(stops, id) == 0) stops.push_back(id);
  }
  if (stops.size() == known) return false;
  edit_json(folder / kGenerationFile, {{"eos_token_id", stops}, {"_from_model_config", nullptr}});
  return true;
}

std::vector<std::int32_t> read_stop_tokens(const fs::path& folder) {
  Fields settings(generation_settings_of(folder), kGenerationFile);
  if (settings.get("eos_token_id", Json()).is_number()) {
    return {settings.require<std::int32_t>("eos_token_id")};
  }
  return settings.get<std::vector<std::int32_t>>("eos_token_id", {});
}

}  // namespace hone::data
