#include "data/tokenizers/any_tokenizer.h"

#include <absl/strings/str_replace.h>

namespace hone::data {
namespace {

std::string without_spaces_before_marks(std::string text) {
  for (const std::string mark : {".", "?", "!", ",", "' ", "n't", "'m", "'s", "'ve", "'re"})
    absl::StrReplaceAll({{" " + mark, mark == "' " ? "'" : mark}}, &text);
  return text;
}

}  // namespace

AnyTokenizer::AnyTokenizer(const fs::path& folder, const arch::TokenizerRules& rules) {
  if (MarianTokenizer::is_in(folder)) {
    marian_.emplace(folder);
  } else if (has_tokenizer(folder)) {
    tokenizer_.emplace(read_tokenizer(folder, rules));
  }
}

std::string AnyTokenizer::text_of(std::span<const std::int32_t> ids, Side side,
                                  bool keep_special_tokens) const {
  if (!has_words()) return fmt::to_string(fmt::join(ids, " "));
  const std::string text = marian_
                               ? marian_->decode(ids, side == Side::kTarget, keep_special_tokens)
                               : tokenizer_->decode(ids, keep_special_tokens);
  const bool cleans = marian_ ? marian_->cleans_spaces() : tokenizer_->definition().cleans_spaces;
  return cleans && !keep_special_tokens ? without_spaces_before_marks(text) : text;
}

std::vector<std::int32_t> AnyTokenizer::ids_of(std::string_view text, Side side,
                                               bool framed) const {
  if (marian_) return marian_->encode(text, side == Side::kTarget);
  std::vector<std::int32_t> ids;
  for (const Token& token : tokenizer_->encode(text, framed)) ids.push_back(token.id);
  return ids;
}

std::int32_t AnyTokenizer::id_of(const std::string& token) const {
  return marian_ ? marian_->id_of(token) : tokenizer_->id_of(token);
}

}  // namespace hone::data
