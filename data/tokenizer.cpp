#include "data/tokenizer.h"

#include <array>
#include <cstring>

#include "common/files.h"
#include "data/bridge_call.h"

namespace hone::data {

Tokenizer::Tokenizer(TokenizerDefinition definition) : definition_(std::move(definition)) {
  Reply reply("the tokenizer cannot be loaded");
  handle_.reset(reply.check(hone_tokenizer_new(slice(definition_.pipeline), reply.out())),
                hone_tokenizer_free);
}

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  Reply reply("the text cannot be tokenised");
  reply.check(hone_tokenizer_encode(handle_.get(), slice(text), add_special_tokens, reply.out()));
  std::array<std::uint32_t, 3> fields{};
  std::vector<Token> tokens;
  tokens.reserve(reply.bytes().size() / sizeof fields);
  for (std::size_t at = 0; at < reply.bytes().size(); at += sizeof fields) {
    std::memcpy(fields.data(), &reply.bytes()[at], sizeof fields);
    tokens.push_back({static_cast<std::int32_t>(fields[0]), {fields[1], fields[2]}});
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
  const std::vector<Token> tokens = encode(token, false);
  if (tokens.size() != 1) refuse("'{}' is not one token of this model's tokenizer", token);
  return tokens.front().id;
}

}  // namespace hone::data
