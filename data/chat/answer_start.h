// Where an answer begins, when a template writes the turns before it in one way as a prompt and in
// another as history. The rule works on whole tokens, tags and words, and so cuts none.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace hone::data {

// Cuts text into atoms: the tokenizer's added tokens, tags in `<>` or `[]`, words, and single
// marks.
class Atoms {
 public:
  explicit Atoms(const std::set<std::string>& added_tokens);

  // The first `most`, without the spaces between them.
  std::vector<std::string_view> of(std::string_view text, std::size_t most = SIZE_MAX) const;
  // The longest added token that opens the text; empty if none does.
  std::string_view added_token_at(std::string_view text) const;
  // Whether that place is inside an added token or a tag.
  bool is_cut_at(std::string_view text, std::size_t place) const;

 private:
  std::string_view marker_at(std::string_view text) const;

  std::set<std::string, std::less<>> added_;
  std::set<std::size_t, std::greater<>> lengths_;
};

// Each is what a render has after the text of the message before the answer.
struct Tails {
  // In the prompt that the answer would be served.
  std::string_view prompt;
  // In the conversation up to the answer.
  std::string_view turn;
  // The same with a plain word for the answer, up to that word.
  std::string_view lead;
};

// What the model is to write after the prompt: the turn, without the header that the prompt has
// already, and with its reasoning closed or left out as the prompt's last tags ask. `answer` and
// `reasoning` are the message's own.
std::string continuation(const Atoms& atoms, const Tails& tails, std::string_view answer,
                         std::string_view reasoning);

}  // namespace hone::data
