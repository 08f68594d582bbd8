#include "data/chat_format.h"

#include <algorithm>

namespace hone::data {
namespace {

constexpr std::size_t kNowhere = std::string::npos;
constexpr const char* kSpaces = " \t\r\n";

std::size_t trimmed_size(std::string_view text) { return text.find_last_not_of(kSpaces) + 1; }

// What any template can be expected to keep of a message: they trim it, and move its reasoning.
std::string_view kept_text(const Json& message) {
  std::string_view text = message["content"].get_ref<const std::string&>();
  const std::string_view end_of_reasoning = "</think>";
  const std::size_t at = text.rfind(end_of_reasoning);
  if (at != kNowhere && message["role"] == "assistant")
    text.remove_prefix(at + end_of_reasoning.size());

  // Python also trims spaces outside ASCII, so whatever is not plain ASCII goes from the ends.
  const auto is_plain = [](unsigned char byte) { return byte > ' ' && byte < 0x80; };
  while (!text.empty() && !is_plain(text.front())) text.remove_prefix(1);
  while (!text.empty() && !is_plain(text.back())) text.remove_suffix(1);
  return text;
}

}  // namespace

ChatFormat::ChatFormat(ChatTemplate chat_template, const Tokenizer& tokenizer,
                       const std::optional<std::string>& end_token)
    : template_(std::move(chat_template)) {
  const std::string& suffix = template_.answer_suffix();
  std::size_t first = kNowhere;
  for (const std::string& token : tokenizer.definition().added_tokens) {
    const std::size_t at = suffix.find(token);
    if (at == kNowhere || at > first || trimmed_size(token) == 0) continue;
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
