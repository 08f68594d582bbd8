#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/chat_template.h"
#include "data/conversation.h"
#include "data/tokenizer.h"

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
// A render that loses a message is refused. Safe to share between threads.
class ChatFormat {
 public:
  // `end_token` ends the answers of a template that has no token of its own for that.
  ChatFormat(ChatTemplate chat_template, const Tokenizer& tokenizer,
             const std::optional<std::string>& end_token);

  // One render of the whole conversation, where that shows each learnt answer after the prompt that
  // it would be served. An answer that the template rewrites later gets a text of its own.
  std::vector<MarkedText> mark_answers(const Conversation& conversation) const;
  // One render, all of it learnt.
  MarkedText mark_everything(const Conversation& conversation) const;
  // The prompt for the next answer.
  std::string prompt(const Conversation& conversation) const;

  const std::string& end_of_turn() const { return end_of_turn_; }

 private:
  // `text` is the render that ends with the message.
  MarkedText mark_turn(const Conversation& conversation, const ChatTemplate::Chat& chat,
                       std::size_t index, std::string text) const;
  // Writes the end of the last answer, if the template has not, and drops what follows it.
  MarkedText with_last_end(MarkedText marked) const;

  ChatTemplate template_;
  std::string end_of_turn_;
  bool template_ends_turns_ = false;
};

}  // namespace hone::data
