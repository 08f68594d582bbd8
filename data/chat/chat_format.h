#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/chat/answer_start.h"
#include "data/chat/chat_template.h"
#include "data/rows/conversation.h"
#include "data/tokenizers/tokenizer.h"

namespace hone::data {

// A text, and the parts of it that are learnt.
struct MarkedText {
  std::string text;
  std::vector<Span> learnt;
  // Where an answer ends, but the text goes on without a token for that. The end is learnt in place
  // of the token that follows.
  std::vector<std::size_t> unwritten_ends;
};

// Finds the answers in what a chat template renders. It needs no markers in the template: an answer
// is what a turn adds to the prompt that it would be served, up to the token that ends the turn.
// A render that loses a message is refused, and so is an answer that would cut a token or a tag, or
// take in a header. Safe to share between threads.
class ChatFormat {
 public:
  // `end_token` ends the answers of a template that has no token of its own for that.
  ChatFormat(ChatTemplate chat_template, const Tokenizer& tokenizer,
             const std::optional<std::string>& end_token);

  // One render of the whole conversation, where that shows each learnt answer after the prompt that
  // it would be served. An answer that the template rewrites later gets a text of its own. `use` is
  // given each text, and says whether its answer begins within the tokens that are kept; once one
  // does not, only the last answer is marked.
  void mark_answers(const Conversation& conversation,
                    const std::function<bool(const MarkedText&)>& use) const;
  // One render, all of it learnt.
  MarkedText mark_everything(const Conversation& conversation) const;
  // The prompt for the next answer.
  std::string prompt(const Conversation& conversation) const;

  // Whether a prompt that is given as plain text has been through this template already.
  bool has_written(std::string_view prompt) const;

  const ChatTemplate& chat_template() const { return template_; }
  const std::string& end_of_turn() const { return end_of_turn_; }
  // The token at which a model hands over to a tool; empty if a call ends as any turn does.
  const std::string& end_of_call() const { return end_of_call_; }

 private:
  // The served prompt of the message, and its answer.
  MarkedText mark_turn(const Conversation& conversation, const ChatTemplate::Chat& chat,
                       std::size_t index) const;
  // For a `text` that does not open with its `prompt`.
  std::string answer_after(const Conversation& conversation, std::size_t index,
                           std::string_view prompt, std::string_view text) const;
  void check_answer(const Json& message, std::size_t index, const MarkedText& turn) const;
  // Marks the answer after `previous`, the last that `whole` has, in a time that does not grow with
  // the conversation. False if it cannot.
  bool mark_nearby(const Conversation& conversation, std::span<const std::size_t> requests,
                   std::size_t previous, std::size_t index, MarkedText& whole) const;
  // Writes the end of the last answer, if the template has not, and drops what follows it.
  MarkedText with_last_end(MarkedText marked) const;

  ChatTemplate template_;
  Atoms atoms_;
  std::string end_of_turn_;
  std::string end_of_call_;
  bool template_ends_turns_ = false;
};

}  // namespace hone::data
