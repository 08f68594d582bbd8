#pragma once

#include "data/tokenizers/any_tokenizer.h"

namespace hone::data {

// Texts at which an answer ends, wherever they fall among its tokens.
class StopStrings {
 public:
  // Refuses an empty one, and a model without a tokenizer.
  StopStrings(std::vector<std::string> strings, AnyTokenizer tokenizer);

  const std::vector<std::string>& strings() const { return strings_; }
  // Whether the answer has one now, if it had none before its last token.
  bool end(std::span<const std::int32_t> answer) const;
  // The text before the first of them.
  std::string cut(std::string text) const;

 private:
  std::vector<std::string> strings_;
  AnyTokenizer tokenizer_;
};

}  // namespace hone::data
