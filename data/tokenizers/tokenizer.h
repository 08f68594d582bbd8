#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "data/bridge/bridge.h"
#include "data/tokenizers/tokenizer_files.h"

namespace hone::data {

// A range of bytes in a text.
struct Span {
  std::size_t begin;
  std::size_t end;

  bool operator==(const Span&) const = default;
};

struct Token {
  std::int32_t id;
  // Empty for a token that the tokenizer adds.
  Span source;

  bool operator==(const Token&) const = default;
};

// What a classifier reads.
struct TypedTokens {
  std::vector<std::int32_t> ids;
  std::vector<std::int32_t> types;
  bool is_cut = false;
};

// Hugging Face's tokenizer. Safe to share between threads.
class Tokenizer {
 public:
  explicit Tokenizer(TokenizerDefinition definition);

  std::vector<Token> encode(std::string_view text, bool add_special_tokens) const;
  // With its special tokens. The longer text loses its end until they fit.
  TypedTokens encode_pair(std::string_view first, const std::optional<std::string>& second,
                          std::int64_t max_length) const;
  std::string decode(std::span<const std::int32_t> ids, bool keep_special_tokens = false) const;
  // Refuses a text that is not exactly one token.
  std::int32_t id_of(const std::string& token) const;
  const TokenizerDefinition& definition() const { return definition_; }

 private:
  std::vector<Token> encode_part(std::string_view text, Span part, bool add_special_tokens) const;

  TokenizerDefinition definition_;
  std::shared_ptr<HoneTokenizer> handle_;
};

}  // namespace hone::data
