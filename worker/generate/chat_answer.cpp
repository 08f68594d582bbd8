#include "worker/generate/chat_answer.h"

#include "common/base/text.h"

namespace hone::train {
namespace {

// A decoder may drop the space of the first token that it sees, so it is shown some earlier ones.
std::string text_after(const data::Tokenizer& tokenizer, Ids tokens, std::size_t earlier) {
  const std::string text = tokenizer.decode(tokens, true);
  return text.substr(std::min(tokenizer.decode(tokens.first(earlier), true).size(), text.size()));
}

std::string unsent(const std::string& text, std::size_t& sent) {
  return text.substr(std::min(std::exchange(sent, std::max(sent, text.size())), text.size()));
}

}  // namespace

void ChatAnswer::spell(Ids tokens, bool has_ended) {
  // A character has up to four bytes, which may each be a token.
  constexpr std::size_t kLongestCharacter = 4;
  const std::string more = text_after(tokenizer_, tokens.subspan(context_), spelt_ - context_);
  const bool is_partial =
      more.ends_with("\uFFFD") && tokens.size() - spelt_ < 4 * kLongestCharacter;
  if (!has_ended && (more.empty() || is_partial)) return;
  text_ += as_valid_utf8(more);
  context_ = std::exchange(spelt_, tokens.size());
}

v1::ChatPiece::LogProb ChatAnswer::describe(const TokenChance& chance) const {
  v1::ChatPiece::LogProb entry;
  entry.set_token(as_valid_utf8(
      text_after(tokenizer_, std::array{std::max(prompt_.back(), 0), chance.token}, 1)));
  entry.set_logprob(chance.log_prob);
  return entry;
}

v1::ChatPiece ChatAnswer::advance(const Answer& answer, bool has_ended) {
  v1::ChatPiece piece;
  spell(answer.without_end_token(), has_ended);
  const data::AnswerParts parts = has_ended ? splitter_.whole(text_) : splitter_.so_far(text_);
  piece.set_reasoning(unsent(parts.reasoning, reasoning_sent_));
  piece.set_content(unsent(parts.content, content_sent_));
  if (!answer.chances.empty() && !answer.has_end_token) {
    const std::vector<TokenChance>& chances = answer.chances.back();
    v1::ChatPiece::LogProb& own = *piece.add_logprobs() = describe(chances.front());
    for (const TokenChance& other : std::span(chances).subspan(1))
      *own.add_top_logprobs() = describe(other);
  }
  if (!has_ended) return piece;
  for (const data::ToolCall& call : parts.calls) {
    v1::ChatPiece::ToolCall& entry = *piece.add_tool_calls();
    entry.set_name(call.name);
    entry.set_arguments(call.arguments.dump());
  }
  piece.set_end(answer.is_cut         ? v1::ChatPiece::LENGTH
                : parts.calls.empty() ? v1::ChatPiece::STOP
                                      : v1::ChatPiece::TOOL_CALLS);
  piece.set_prompt_tokens(std::ssize(prompt_));
  piece.set_completion_tokens(std::ssize(answer.tokens));
  return piece;
}

}  // namespace hone::train
