// What transformers' AutoTokenizer makes of a folder. It does not always use tokenizer.json as it
// stands: for some classes it keeps only the vocabulary and builds the rest anew.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "common/json.h"

namespace hone::data {

// How Qwen splits text into words.
inline constexpr const char* kQwenPattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

struct TokenizerDefinition {
  // In the format of tokenizer.json, without padding or truncation.
  std::string pipeline;
  // By their role, such as `eos_token`.
  std::map<std::string, std::string> named_tokens;
  // Tokens that are matched whole, before the text is split.
  std::set<std::string> added_tokens;
  std::optional<std::string> chat_template;
  // Whether decoding takes out the spaces before punctuation.
  bool cleans_spaces = false;
};

bool has_tokenizer(const std::filesystem::path& folder);
// As the tokenizer's config names it, or else the model's; empty if neither does.
std::string tokenizer_class(const std::filesystem::path& folder);
TokenizerDefinition read_tokenizer(const std::filesystem::path& folder,
                                   const std::string& model_type);

}  // namespace hone::data
