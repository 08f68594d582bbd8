#include "data/tokenizers/added_tokens.h"

#include <algorithm>
#include <map>

#include "common/base/json.h"

namespace hone::data {
namespace {

std::int32_t first_free_id(const nlohmann::json& pipeline, const Tokenizer& tokenizer) {
  const nlohmann::json& vocab = pipeline["model"]["vocab"];
  auto free = static_cast<std::int32_t>(vocab.size());
  for (const nlohmann::json& id : vocab) {
    if (id.is_number()) free = std::max(free, id.get<std::int32_t>() + 1);
  }
  for (const std::string& token : tokenizer.definition().added_tokens)
    free = std::max(free, tokenizer.id_of(token) + 1);
  return free;
}

// Both files may list the special tokens, under either of two names.
void list_as_special(const fs::path& file, const std::vector<AddedToken>& tokens) {
  Json settings = read_optional_json(file);
  const bool has_new_name = settings.value("extra_special_tokens", Json()).is_array();
  const char* key = has_new_name ? "extra_special_tokens" : "additional_special_tokens";
  for (const AddedToken& token : tokens) {
    if (token.is_special && std::ranges::count(settings[key], Json(token.text)) == 0)
      settings[key].push_back(token.text);
  }
  write_json(file, settings);
}

// Where the settings describe the added tokens, they count before tokenizer.json.
void describe_in_settings(const fs::path& file, const nlohmann::json& added) {
  Json settings = read_optional_json(file);
  if (!settings.contains("added_tokens_decoder")) return;
  for (Json token : added) {
    const std::string id = token["id"].dump();
    token.erase("id");
    settings["added_tokens_decoder"][id] = token;
  }
  write_json(file, settings);
}

}  // namespace

std::vector<AddedToken> added_tokens_of(const Tokenizer& tokenizer) {
  const auto pipeline = nlohmann::json::parse(tokenizer.definition().pipeline);
  std::vector<AddedToken> tokens;
  for (const nlohmann::json& token : pipeline["added_tokens"])
    tokens.push_back(
        {token["content"], token.value("special", false), tokenizer.id_of(token["content"])});
  return tokens;
}

std::int32_t grow_tokenizer(const fs::path& folder, const arch::TokenizerRules& rules,
                            std::vector<AddedToken>& tokens) {
  TokenizerDefinition definition = read_tokenizer(folder, rules);
  auto pipeline = nlohmann::json::parse(definition.pipeline);
  const std::int32_t first_free = first_free_id(pipeline, Tokenizer(definition));
  nlohmann::json& added = pipeline["added_tokens"];
  std::map<std::string, std::size_t> places;
  for (std::size_t at = 0; at < added.size(); ++at) places[added[at]["content"]] = at;
  for (const AddedToken& token : tokens) {
    if (!definition.added_tokens.insert(token.text).second) {
      if (token.is_special) added[places.at(token.text)]["special"] = true;
      continue;
    }
    added.push_back({{"id", 0},
                     {"content", token.text},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false},
                     {"normalized", !token.is_special},
                     {"special", token.is_special}});
  }
  definition.pipeline = pipeline.dump();
  const Tokenizer grown(definition);
  for (nlohmann::json& token : added) token["id"] = grown.id_of(token["content"]);
  for (AddedToken& token : tokens) token.id = grown.id_of(token.text);

  const fs::path file = folder / "tokenizer.json";
  auto stored = fs::exists(file) ? nlohmann::json::parse(read_file(file)) : pipeline;
  stored["added_tokens"] = added;
  write_file(file, stored.dump());
  describe_in_settings(folder / "tokenizer_config.json", added);
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    if (fs::exists(folder / name) && std::ranges::any_of(tokens, &AddedToken::is_special))
      list_as_special(folder / name, tokens);
  }
  return first_free;
}

}  // namespace hone::data
