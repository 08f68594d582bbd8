#pragma once

#include "data/chat/answer_parts.h"
#include "data/tokenizers/tokenizer.h"
#include "hone/v1/chat.pb.h"
#include "worker/generate/request.h"

namespace hone::train {

// Turns one answer into pieces as it grows. Its arguments must outlive it.
class ChatAnswer {
 public:
  ChatAnswer(const data::Tokenizer& tokenizer, const data::AnswerSplitter& splitter, Ids prompt)
      : tokenizer_(tokenizer), splitter_(splitter), prompt_(prompt) {}

  // To be called for each token. The piece is empty while there is nothing certain to say.
  v1::ChatPiece advance(const Answer& answer, bool has_ended);

 private:
  void spell(Ids tokens, bool has_ended);
  v1::ChatPiece::LogProb describe(const TokenChance& chance) const;

  const data::Tokenizer& tokenizer_;
  const data::AnswerSplitter& splitter_;
  Ids prompt_;
  // Of the first `spelt_` tokens. Those from `context_` on are decoded again with the next.
  std::string text_;
  std::size_t spelt_ = 0;
  std::size_t context_ = 0;
  std::size_t content_sent_ = 0;
  std::size_t reasoning_sent_ = 0;
};

}  // namespace hone::train
