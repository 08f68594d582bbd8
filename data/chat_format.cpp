#include "data/chat_format.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "data/images/references.h"

namespace hone::data {
namespace {

constexpr std::size_t kNowhere = std::string::npos;

// The length without the spaces at the end.
std::size_t trimmed_size(std::string_view text) {
  const std::string_view inner = stripped(text);
  return inner.data() - text.data() + inner.size();
}

// Templates may quote a tool's result as JSON, which leaves its words alone.
std::string_view first_word(std::string_view text) {
  const auto begin = std::ranges::find_if(text, absl::ascii_isalnum);
  return {begin, std::find_if_not(begin, text.end(), absl::ascii_isalnum)};
}

// What any template can be expected to keep of a message: they trim it, and move its reasoning.
std::string_view sure_text(const Json& message) {
  return is_tool_result(message) ? first_word(visible_text(message))
                                 : last_text_in(visible_text(message));
}

// Refuses a render that lacks something of the first `count` messages.
void check_kept(const Conversation& conversation, std::size_t count, std::string_view text) {
  for (std::size_t index = 0; index < count; ++index) {
    const Json& message = conversation.messages[index];
    const auto require = [&](std::string_view piece, const char* what) {
      if (text.find(piece) != kNowhere) return;
      refuse(
          "the chat template leaves out the {} of message {} ({}); set chat_template to one that "
          "keeps it, or change its role with rename_roles",
          what, index + 1, message["role"].get<std::string>());
    };
    require(sure_text(message), "text");
    if (!message.contains("tool_calls")) continue;
    for (const Json& call : message["tool_calls"]) require(tool_name(call), "tool call");
  }
}

// Where the answer's own part begins in a `text` that does not open with its served `prompt`. The
// prompt may end in an opened reasoning block, or have the system message in its last turn.
std::size_t start_of_answer(std::string_view text, std::string_view prompt,
                            std::string_view question, std::string_view answer) {
  const std::size_t limit =
      answer.empty() ? text.size() : std::min(text.rfind(answer), text.size());
  std::size_t start = std::ranges::mismatch(text, prompt).in1 - text.begin();
  const std::size_t in_prompt = prompt.rfind(question);
  if (in_prompt != kNowhere && start < in_prompt + question.size()) {
    // What follows the question in the prompt shows where it ends in the text.
    const std::string_view closing = prompt.substr(in_prompt + question.size());
    std::size_t longest = 0;
    for (std::size_t at = text.find(question); at != kNowhere && at + question.size() <= limit;
         at = text.find(question, at + 1)) {
      const std::string_view rest = text.substr(at + question.size());
      const std::size_t shared = std::ranges::mismatch(rest, closing).in1 - rest.begin();
      if (shared < longest) continue;
      longest = shared;
      start = at + question.size() + shared;
    }
  }
  return std::min(start, limit);
}

// A prompt that has closed the reasoning takes no more of it, and one that has opened it needs its
// end.
std::string fit_reasoning(std::string_view prompt, std::string_view rest, const Json& message) {
  const std::size_t end = rest.rfind(kEndOfThink);
  const auto from_first_word = [](std::string_view text) {
    return text.substr(stripped(text).data() - text.data());
  };
  if (stripped(prompt).ends_with(kEndOfThink) && end != kNowhere)
    return std::string(from_first_word(rest.substr(end + kEndOfThink.size())));
  if (stripped(prompt).ends_with(kThink) && end == kNowhere) {
    return fmt::format("{}\n{}\n\n{}", reasoning_of(message), kEndOfThink, from_first_word(rest));
  }
  return std::string(rest);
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

MarkedText ChatFormat::mark_turn(const Conversation& conversation, const ChatTemplate::Chat& chat,
                                 std::size_t index, std::string text) const {
  const std::string_view answer = visible_text(conversation.messages[index]);
  // A greeting that opens the conversation has no prompt to be compared with.
  const std::string prompt =
      index > 0 ? chat.render(index, true) : text.substr(0, text.rfind(answer));
  if (!text.starts_with(prompt)) {
    const std::size_t start =
        start_of_answer(text, prompt, sure_text(conversation.messages[index - 1]), answer);
    text = prompt + fit_reasoning(prompt, std::string_view(text).substr(start),
                                  conversation.messages[index]);
  }

  const std::size_t last_end = text.rfind(end_of_turn_);
  const bool ended = last_end != kNowhere && last_end >= prompt.size();
  const std::size_t end =
      ended ? last_end + end_of_turn_.size() : std::max(trimmed_size(text), prompt.size());
  if (ended || template_ends_turns_) return {text, {{prompt.size(), end}}};
  return {text, {{prompt.size(), end}}, {end}};
}

MarkedText ChatFormat::with_last_end(MarkedText marked) const {
  if (marked.unwritten_ends.empty() || marked.unwritten_ends.back() < marked.learnt.back().end)
    return marked;
  marked.text = marked.text.substr(0, marked.unwritten_ends.back()) + end_of_turn_;
  marked.learnt.back().end = marked.text.size();
  marked.unwritten_ends.pop_back();
  return marked;
}

std::vector<MarkedText> ChatFormat::mark_answers(const Conversation& conversation) const {
  const ChatTemplate::Chat chat(template_, conversation.messages, conversation.variables);
  const std::size_t count = conversation.messages.size();
  MarkedText whole{chat.render(count, false), {}};
  std::vector<MarkedText> texts;
  for (std::size_t index = 0; index < count; ++index) {
    if (!conversation.learnt[index]) continue;
    MarkedText turn = mark_turn(conversation, chat, index,
                                index + 1 == count ? whole.text : chat.render(index + 1, false));
    const Span answer = turn.learnt.front();
    if (whole.text.starts_with(std::string_view(turn.text).substr(0, answer.end))) {
      whole.learnt.push_back(answer);
      std::ranges::copy(turn.unwritten_ends, std::back_inserter(whole.unwritten_ends));
    } else {
      check_kept(conversation, index + 1, turn.text);
      texts.push_back(with_last_end(std::move(turn)));
    }
  }
  if (!whole.learnt.empty()) {
    check_kept(conversation, count, whole.text);
    texts.push_back(with_last_end(std::move(whole)));
  }
  if (texts.empty() && conversation.has_muted) refuse("every answer has weight 0");
  if (texts.empty())
    refuse(
        "there is no assistant message to learn from; add one, or map its role with rename_roles");
  return texts;
}

MarkedText ChatFormat::mark_everything(const Conversation& conversation) const {
  if (conversation.has_muted)
    refuse("weight 0 needs assistant_only_loss, or for a completion completion_only_loss");
  const ChatTemplate::Chat chat(template_, conversation.messages, conversation.variables);
  const std::size_t count = conversation.messages.size();
  std::string text = chat.render(count, false);
  // A template may write the system message only into a prompt.
  if (conversation.learnt.back() &&
      text.find(sure_text(conversation.messages.front())) == kNowhere) {
    text = with_last_end(mark_turn(conversation, chat, count - 1, text)).text;
  }
  check_kept(conversation, count, text);
  if (!template_ends_turns_ && !text.ends_with(end_of_turn_))
    text = text.substr(0, trimmed_size(text)) + end_of_turn_;
  return {text, {{0, text.size()}}};
}

std::string ChatFormat::prompt(const Conversation& conversation) const {
  // Leaving out a last answer lets a file of training rows serve as prompts.
  std::size_t count = conversation.messages.size();
  if (count > 1 && conversation.messages.back()["role"] == "assistant") --count;
  std::string text = ChatTemplate::Chat(template_, conversation.messages, conversation.variables)
                         .render(count, true);
  check_kept(conversation, count, text);
  return text;
}

}  // namespace hone::data
