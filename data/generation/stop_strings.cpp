#include "data/generation/stop_strings.h"

#include <algorithm>

namespace hone::data {

StopStrings::StopStrings(std::vector<std::string> strings, AnyTokenizer tokenizer)
    : strings_(std::move(strings)), tokenizer_(std::move(tokenizer)) {
  if (!tokenizer_.has_words()) refuse("stop strings need a model with a tokenizer");
  if (std::ranges::any_of(strings_, &std::string::empty)) refuse("a stop string is empty");
}

bool StopStrings::end(std::span<const std::int32_t> answer) const {
  // A token has at least a byte. One more is needed, as a decoder may drop the first one's space.
  const std::size_t tokens = std::ranges::max_element(strings_, {}, &std::string::size)->size() + 1;
  const std::string tail =
      tokenizer_.text_of(answer.last(std::min(answer.size(), tokens)), AnyTokenizer::Side::kTarget,
                         /*keep_special_tokens=*/true);
  return cut(tail).size() < tail.size();
}

std::string StopStrings::cut(std::string text) const {
  std::size_t end = text.size();
  for (const std::string& stop : strings_) end = std::min(end, text.find(stop));
  text.resize(end);
  return text;
}

}  // namespace hone::data
