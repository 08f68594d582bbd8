// What transformers' AutoTokenizer makes of a folder. It does not always use tokenizer.json as it
// stands: for some classes it keeps only the vocabulary and builds the rest anew.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "arch/architecture.h"
#include "common/base/json.h"

namespace hone::data {

// How Qwen splits text into words.
inline constexpr const char* kQwenPattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
// Qwen3.5 keeps a combining mark with its letter.
inline constexpr const char* kQwen35Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

inline constexpr const char* kDefaultTemplate = "default";
inline constexpr const char* kToolTemplate = "tool_use";

struct TokenizerDefinition {
  // In the format of tokenizer.json, without padding or truncation.
  std::string pipeline;
  // By their role, such as `eos_token`.
  std::map<std::string, std::string> named_tokens;
  // Tokens that are matched whole, before the text is split.
  std::set<std::string> added_tokens;
  // By name; `default` is the usual one, and `tool_use` is for rows with tools.
  std::map<std::string, std::string> chat_templates;
  bool splits_special_tokens = false;
  // Whether decoding takes out the spaces before punctuation.
  bool cleans_spaces = false;
};

bool has_tokenizer(const std::filesystem::path& folder);
// The class that transformers would take. Empty means that tokenizer.json is taken as it is.
std::string tokenizer_class(const std::filesystem::path& folder,
                            const arch::TokenizerRules& rules = {});
TokenizerDefinition read_tokenizer(const std::filesystem::path& folder,
                                   const arch::TokenizerRules& rules);

// Rewrites a tokenizer's files so that they give those tokens by themselves, in a folder of any
// name and without a config.json, and to programs that read only tokenizer.json.
void settle_tokenizer(const std::filesystem::path& folder, const arch::TokenizerRules& rules);

}  // namespace hone::data
