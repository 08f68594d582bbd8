#include "data/chat_format.h"

#include <algorithm>
#include <utility>

namespace hone::data {
namespace {

constexpr std::size_t kNowhere = std::string::npos;

// Without the spaces at its ends, as Jinja's `trim` leaves it.
std::string_view stripped(std::string_view text) {
  static const std::vector<std::string_view> kSpaces = {
      " ",      "\t",     "\n",     "\v",     "\f",     "\r",     "\u0085", "\u00a0", "\u1680",
      "\u2000", "\u2001", "\u2002", "\u2003", "\u2004", "\u2005", "\u2006", "\u2007", "\u2008",
      "\u2009", "\u200a", "\u2028", "\u2029", "\u202f", "\u205f", "\u3000"};
  for (std::size_t before = kNowhere; std::exchange(before, text.size()) != text.size();) {
    for (const std::string_view space : kSpaces) {
      if (text.ends_with(space)) text.remove_suffix(space.size());
      if (text.starts_with(space)) text.remove_prefix(space.size());
    }
  }
  return text;
}

// The length without the spaces at the end.
std::size_t trimmed_size(std::string_view text) {
  const std::string_view inner = stripped(text);
  return inner.data() - text.data() + inner.size();
}

// What any template can be expected to keep of a message: they trim it, and move its reasoning.
std::string_view kept_text(const Json& message) {
  std::string_view text = message["content"].get_ref<const std::string&>();
  const std::string_view end_of_reasoning = "</think>";
  const std::size_t at = text.rfind(end_of_reasoning);
  if (at != kNowhere && message["role"] == "assistant")
    text.remove_prefix(at + end_of_reasoning.size());

  return stripped(text);
}

}  // namespace

ChatFormat::ChatFormat(ChatTemplate chat_template, const Tokenizer& tokenizer,
                       const std::optional<std::string>& end_token)
    : template_(std::move(chat_template)) {
  const std::string& suffix = template_.answer_suffix();
  std::size_t first = kNowhere;
  for (const std::string& token : tokenizer.definition().added_tokens) {
    const std::size_t at = suffix.find(token);
    if (at == kNowhere || at > first || stripped(token).empty()) continue;
    first = at;
    end_of_turn_ = token;
  }
  template_ends_turns_ = first != kNowhere;
  if (template_ends_turns_) return;
  if (!end_token)
    refuse("neither the chat template nor the tokenizer ends an answer; set eos_token");
  end_of_turn_ = *end_token;
}

std::string ChatFormat::render(const Conversation& conversation, std::size_t count,
                               bool as_prompt) const {
  const auto messages = std::span(conversation.messages).first(count);
  std::string text = template_.render(messages, conversation.variables, as_prompt);
  for (std::size_t index = 0; index < count; ++index) {
    // Templates may quote a tool's result as JSON.
    const std::string role = messages[index]["role"];
    const bool quoted = role == "tool" || role == "ipython" || role == "function";
    if (!quoted && text.find(kept_text(messages[index])) == kNowhere) {
      refuse("the chat template leaves out the text of message {} ({})", index + 1, role);
    }
  }
  return text;
}

MarkedText ChatFormat::mark_turn(const Conversation& conversation, std::size_t index) const {
  std::string text = render(conversation, index + 1, false);
  const std::string_view answer = kept_text(conversation.messages[index]);
  // A greeting that opens the conversation has no prompt to be compared with.
  const std::string prompt =
      index > 0 ? render(conversation, index, true) : text.substr(0, text.rfind(answer));

  if (!text.starts_with(prompt)) {
    // The served prompt ends in something that the history lacks, such as an opened reasoning
    // block.
    std::size_t shared = std::ranges::mismatch(text, prompt).in1 - text.begin();
    if (!answer.empty()) shared = std::min(shared, text.rfind(answer));
    text = prompt + text.substr(shared);
  }

  const std::size_t last_end = text.rfind(end_of_turn_);
  const bool ended = last_end != kNowhere && last_end >= prompt.size();
  const std::size_t end =
      ended ? last_end + end_of_turn_.size() : std::max(trimmed_size(text), prompt.size());
  if (ended || template_ends_turns_) return {text, {{prompt.size(), end}}};
  return {text.substr(0, end) + end_of_turn_, {{prompt.size(), end + end_of_turn_.size()}}};
}

std::vector<MarkedText> ChatFormat::mark_answers(const Conversation& conversation) const {
  MarkedText whole{render(conversation, conversation.messages.size(), false), {}};
  std::vector<MarkedText> texts;
  for (std::size_t index = 0; index < conversation.messages.size(); ++index) {
    if (!conversation.learnt[index]) continue;
    MarkedText turn = mark_turn(conversation, index);
    const Span answer = turn.learnt.front();
    if (whole.text.starts_with(std::string_view(turn.text).substr(0, answer.end))) {
      whole.learnt.push_back(answer);
    } else {
      texts.push_back(std::move(turn));
    }
  }
  if (!whole.learnt.empty()) texts.push_back(std::move(whole));
  if (texts.empty()) refuse("there is no assistant message to learn from");
  return texts;
}

MarkedText ChatFormat::mark_everything(const Conversation& conversation) const {
  std::string text = render(conversation, conversation.messages.size(), false);
  if (!template_ends_turns_) text = text.substr(0, trimmed_size(text)) + end_of_turn_;
  return {text, {{0, text.size()}}};
}

std::string ChatFormat::prompt(const Conversation& conversation) const {
  // Leaving out a last answer lets a file of training rows serve as prompts.
  const std::size_t count = conversation.messages.size();
  const bool answered = count > 1 && conversation.messages.back()["role"] == "assistant";
  return render(conversation, answered ? count - 1 : count, true);
}

}  // namespace hone::data
