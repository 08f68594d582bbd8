// The tokens that a tokenizer matches whole, before it splits a text.
#pragma once

#include <string>
#include <vector>

#include "common/base/files.h"
#include "data/tokenizers/tokenizer.h"

namespace hone::data {

struct AddedToken {
  std::string text;
  bool is_special;
  std::int32_t id = 0;
};

std::vector<AddedToken> added_tokens_of(const Tokenizer& tokenizer);

// Rewrites a folder's tokenizer, as transformers' `add_tokens` and `add_special_tokens` would, and
// gives the tokens their ids. One that it has already keeps its own. Returns the first id that was
// free.
std::int32_t grow_tokenizer(const fs::path& folder, const arch::TokenizerRules& rules,
                            std::vector<AddedToken>& tokens);

}  // namespace hone::data
