#pragma once

#include <optional>

#include "data/tokenizers/marian_tokenizer.h"
#include "data/tokenizers/tokenizer.h"

namespace hone::data {

// Whichever tokenizer a folder has, if it has one. Safe to share between threads.
class AnyTokenizer {
 public:
  static bool can_spell(const fs::path& folder) {
    return has_tokenizer(folder) || MarianTokenizer::is_in(folder);
  }
  AnyTokenizer(const fs::path& folder, const arch::TokenizerRules& rules);
  explicit AnyTokenizer(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  bool has_words() const { return tokenizer_ || marian_; }
  // Tokens as text, or as their numbers without a tokenizer. Marian's sources have a tokenizer of
  // their own.
  enum class Side { kSource, kTarget };
  std::string text_of(std::span<const std::int32_t> ids, Side side = Side::kTarget,
                      bool keep_special_tokens = false) const;

  // These need a tokenizer. `framed` adds the special tokens that a tokenizer.json puts around a
  // text.
  std::vector<std::int32_t> ids_of(std::string_view text, Side side, bool framed = false) const;
  std::int32_t id_of(const std::string& token) const;

 private:
  std::optional<Tokenizer> tokenizer_;
  std::optional<MarianTokenizer> marian_;
};

}  // namespace hone::data
