#include "data/tokenizers/tokenizer.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "common/base/files.h"
#include "common/base/progress.h"
#include "data/bridge/call.h"

namespace hone::data {

Tokenizer::Tokenizer(TokenizerDefinition definition) : definition_(std::move(definition)) {
  Reply reply("the tokenizer cannot be loaded");
  handle_.reset(reply.check(hone_tokenizer_new(slice(definition_.pipeline),
                                               definition_.splits_special_tokens, reply.out())),
                hone_tokenizer_free);
}

// The library takes up to a hundred bytes for each of a text, so a long one goes in windows. Each
// starts some way before the end of the last, and they are joined where their tokens agree.
std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  constexpr std::size_t kWindow = 1 << 20;
  constexpr std::size_t kOverlap = 1024;
  const auto end_of_window = [&](std::size_t start, std::size_t size) {
    std::size_t end = std::min(start + size, text.size());
    while (end < text.size() && (text[end] & 0xc0) == 0x80) ++end;
    return end;
  };
  std::size_t end = end_of_window(0, kWindow);
  std::vector<Token> tokens = encode_part(text, {0, end}, add_special_tokens);
  while (end < text.size()) {
    if (tokens.size() < 2 * kOverlap)
      return encode_part(text, {0, text.size()}, add_special_tokens);
    const auto overlap = tokens.end() - kOverlap;
    const std::span<const Token> middle(overlap + kOverlap / 4, kOverlap / 2);
    end = end_of_window(end, kWindow);
    const std::vector<Token> next =
        encode_part(text, {overlap->source.begin, end}, add_special_tokens);
    const auto shared = std::ranges::search(next, middle);
    if (shared.empty()) return encode_part(text, {0, text.size()}, add_special_tokens);
    tokens.erase(overlap + kOverlap / 4, tokens.end());
    tokens.insert(tokens.end(), shared.begin(), next.end());
  }
  return tokens;
}

std::vector<Token> Tokenizer::encode_part(std::string_view text, Span part,
                                          bool add_special_tokens) const {
  note_progress();
  text = text.substr(part.begin, part.end - part.begin);
  Reply reply("the text cannot be tokenised");
  reply.check(hone_tokenizer_encode(handle_.get(), slice(text), add_special_tokens, reply.out()));
  std::array<std::uint32_t, 3> fields{};
  std::vector<Token> tokens;
  tokens.reserve(reply.bytes().size() / sizeof fields);
  for (std::size_t at = 0; at < reply.bytes().size(); at += sizeof fields) {
    std::memcpy(fields.data(), &reply.bytes()[at], sizeof fields);
    const std::size_t offset = fields[2] > 0 ? part.begin : 0;
    tokens.push_back(
        {static_cast<std::int32_t>(fields[0]), {offset + fields[1], offset + fields[2]}});
  }
  return tokens;
}

TypedTokens Tokenizer::encode_pair(std::string_view first, const std::optional<std::string>& second,
                                   std::int64_t max_length) const {
  note_progress();
  Reply reply("the text cannot be tokenised");
  reply.check(hone_tokenizer_encode_pair(handle_.get(), slice(first), slice(second.value_or("")),
                                         second.has_value(), max_length, reply.out()));
  std::vector<std::int32_t> values(reply.bytes().size() / sizeof(std::int32_t));
  std::memcpy(values.data(), reply.bytes().data(), reply.bytes().size());
  TypedTokens tokens{.is_cut = values.front() != 0};
  for (std::size_t at = 1; at < values.size(); at += 2) {
    tokens.ids.push_back(values[at]);
    tokens.types.push_back(values[at + 1]);
  }
  return tokens;
}

std::string Tokenizer::decode(std::span<const std::int32_t> ids, bool keep_special_tokens) const {
  Reply reply("the tokens cannot be decoded");
  reply.check(
      hone_tokenizer_decode(handle_.get(), slice(bytes_of(ids)), keep_special_tokens, reply.out()));
  return std::string(reply.bytes());
}

std::int32_t Tokenizer::id_of(const std::string& token) const {
  if (definition_.added_tokens.contains(token))
    return static_cast<std::int32_t>(hone_tokenizer_id(handle_.get(), slice(token)));
  const std::vector<Token> tokens = encode(token, false);
  if (tokens.size() != 1) refuse("'{}' is not one token of this model's tokenizer", token);
  return tokens.front().id;
}

}  // namespace hone::data
