#include "data/chat/chat_format.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <utility>

#include "common/base/progress.h"
#include "common/base/text.h"
#include "data/rows/image_references.h"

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

// Up to the first switch, such as `/no_think`, that has text before it.
std::string_view without_switches(std::string_view text) {
  while (text.starts_with('/'))
    text = stripped(text.substr(std::min(text.find_first_of(" \n"), text.size())));
  std::size_t slash = text.find('/');
  while (slash != kNowhere && absl::ascii_isalnum(text[slash - 1]))
    slash = text.find('/', slash + 1);
  return stripped(text.substr(0, slash));
}

// What any template can be expected to keep of a message: they trim it, move its reasoning, and
// take switches out of a system message.
std::string_view sure_text(const Json& message) {
  if (is_tool_result(message)) return first_word(visible_text(message));
  const std::string_view text = last_text_in(visible_text(message));
  return message["role"] == "system" ? without_switches(text) : text;
}

// Refuses a render that lacks something of the first `count` messages.
void check_kept(const Conversation& conversation, std::size_t count, std::string_view text) {
  std::size_t reached = 0;
  for (std::size_t index = 0; index < count; ++index) {
    const Json& message = conversation.messages[index];
    const auto require = [&](std::string_view piece, const char* what, const char* remedy) {
      const std::size_t at = text.find(piece, reached);
      if (at != kNowhere && index > 0) reached = at;
      if (at != kNowhere || text.find(piece) != kNowhere) return;
      refuse(
          "the chat template leaves out the {} of message {} ({}); set chat_template to one that "
          "keeps it, such as chatml{}",
          what, index + 1, message["role"].get<std::string>(), remedy);
    };
    require(sure_text(message), "text",
            is_tool_result(message) ? "" : ", or change its role with rename_roles");
    if (!message.contains("tool_calls")) continue;
    for (const Json& call : message["tool_calls"]) require(tool_name(call), "tool call", "");
  }
}

// What the text has after the last `word`.
std::optional<std::string_view> after_last(std::string_view text, std::string_view word) {
  const std::size_t at = text.rfind(word);
  return at == kNowhere ? std::nullopt : std::optional(text.substr(at + word.size()));
}

}  // namespace

ChatFormat::ChatFormat(ChatTemplate chat_template, const Tokenizer& tokenizer,
                       const std::optional<std::string>& end_token)
    : template_(std::move(chat_template)), atoms_(tokenizer.definition().added_tokens) {
  const std::string& suffix = template_.answer_suffix();
  std::size_t reached = 0;
  for (const std::string_view atom : atoms_.of(suffix)) {
    if (atoms_.added_token_at(atom).empty()) continue;
    // Tokens that close the answer's parts may come before the one that ends the turn. What comes
    // after that is set apart by a space, ends only the whole text, or is a header that is always
    // written.
    const std::size_t at = atom.data() - suffix.data();
    const bool goes_on = suffix.find_first_of(" \n", reached) >= at &&
                         !template_.generation_prompt().empty() &&
                         template_.between_turns().find(atom) != kNowhere;
    if (template_ends_turns_ && !goes_on) break;
    end_of_turn_ = atom;
    template_ends_turns_ = true;
    reached = at;
  }
  if (template_ends_turns_) {
    const std::vector<std::string_view> call = atoms_.of(template_.call_suffix());
    if (!call.empty() && std::ranges::count(call, end_of_turn_) == 0)
      end_of_call_ = atoms_.added_token_at(call.back());
    return;
  }
  if (!end_token)
    refuse("neither the chat template nor the tokenizer ends an answer; set eos_token");
  end_of_turn_ = *end_token;
}

bool ChatFormat::has_written(std::string_view prompt) const {
  prompt = stripped(prompt);
  const auto closes = [&](std::string_view end) {
    return stripped(end).size() > 2 && prompt.ends_with(stripped(end));
  };
  const std::string_view opening = atoms_.added_token_at(prompt);
  return closes(template_.prompt_suffix()) || closes(template_.generation_prompt()) ||
         (!opening.empty() && template_.prompt_prefix().find(opening) != kNowhere);
}

// A word in place of the message before the answer shows where that ends in each render.
std::string ChatFormat::answer_after(const Conversation& conversation, std::size_t index,
                                     std::string_view prompt, std::string_view text) const {
  const std::string previous = "tracedmessage";
  const std::string plain = "tracedanswer";
  Conversation traced = conversation.excerpt({{0, index + 1}});
  traced.structured_results.erase(index - 1);
  traced.messages[index - 1]["content"] = previous;
  const ChatTemplate::Chat chat(template_, traced);
  const std::string traced_prompt = chat.render(index, true);
  const std::string traced_text = chat.render(index + 1, false);
  traced.messages[index] = {{"role", "assistant"}, {"content", plain}};
  const std::string with_plain = ChatTemplate::Chat(template_, traced).render(index + 1, false);

  const auto of_prompt = after_last(traced_prompt, previous);
  const auto of_turn = after_last(traced_text, previous);
  const auto lead =
      after_last(std::string_view(with_plain).substr(0, with_plain.rfind(plain)), previous);
  if (!of_prompt || !of_turn || !lead) {
    check_kept(conversation, index, prompt);
    check_kept(conversation, index + 1, text);
    refuse("the answer of message {} cannot be told from what the chat template writes before it",
           index + 1);
  }
  const Json& message = conversation.messages[index];
  return continuation(atoms_, {*of_prompt, *of_turn, *lead}, visible_text(message),
                      reasoning_of(message));
}

void ChatFormat::check_answer(const Json& message, std::size_t index,
                              const MarkedText& turn) const {
  const auto [begin, end] = turn.learnt.front();
  const std::string_view answer = std::string_view(turn.text).substr(begin, end - begin);
  const auto reject = [&](const char* fault) {
    refuse("what the chat template writes for message {} {}, so it cannot be learnt: '{:.60}'",
           index + 1, fault, answer);
  };
  if (atoms_.is_cut_at(turn.text, begin) || atoms_.is_cut_at(turn.text, end))
    reject("begins or ends inside a token or a tag");
  std::size_t own = answer.find(sure_text(message));
  for (const Json& call : message.value("tool_calls", Json::array())) {
    const std::size_t at = answer.find(tool_name(call));
    own = at == kNowhere || own == kNowhere        ? kNowhere
          : sure_text(message).empty() && own == 0 ? at
                                                   : std::min(own, at);
  }
  if (own == kNowhere) reject("lacks its text or its call");
  // A template may close the reasoning as it does a turn, and open another.
  if (!reasoning_of(message).empty()) own = std::min(own, answer.find(reasoning_of(message)));
  const std::string_view before = answer.substr(0, own);
  const std::string_view header = stripped(template_.generation_prompt());
  const bool has_own_marks =
      message["content"].get_ref<const std::string&>().find(before) != kNowhere;
  // Some close an answer's empty text before its call, and the model opens the call's part itself.
  const std::size_t header_at = header.empty() ? kNowhere : stripped(before).find(header);
  const bool has_header = message.contains("tool_calls") ? header_at == 0 : header_at != kNowhere;
  if (!has_own_marks && (has_header || before.find(end_of_turn_) != kNowhere))
    reject("takes in the end of a turn or a header");
}

MarkedText ChatFormat::mark_turn(const Conversation& conversation, const ChatTemplate::Chat& chat,
                                 std::size_t index) const {
  std::string text = chat.render(index + 1, false);
  const Json& message = conversation.messages[index];
  // A greeting that opens the conversation has no prompt to be compared with.
  const std::string prompt =
      index > 0 ? chat.render(index, true) : text.substr(0, text.rfind(visible_text(message)));
  if (!text.starts_with(prompt)) text = prompt + answer_after(conversation, index, prompt, text);

  std::size_t end = std::max(trimmed_size(text), prompt.size());
  const std::size_t last_end = text.rfind(end_of_turn_);
  const bool ended = last_end != kNowhere && last_end >= prompt.size();
  if (ended) end = last_end + end_of_turn_.size();
  MarkedText turn{std::move(text), {{prompt.size(), end}}};
  if (!ended && !template_ends_turns_) turn.unwritten_ends = {end};
  return turn;
}

MarkedText ChatFormat::with_last_end(MarkedText marked) const {
  if (marked.unwritten_ends.empty() || marked.unwritten_ends.back() < marked.learnt.back().end)
    return marked;
  marked.text = marked.text.substr(0, marked.unwritten_ends.back()) + end_of_turn_;
  marked.learnt.back().end = marked.text.size();
  marked.unwritten_ends.pop_back();
  return marked;
}

// It renders only the last request and the messages from one answer to the next, and finds what
// they give in the whole text.
bool ChatFormat::mark_nearby(const Conversation& conversation,
                             std::span<const std::size_t> requests, std::size_t previous,
                             std::size_t index, MarkedText& whole) const try {
  const std::vector<Json>& messages = conversation.messages;
  const std::size_t head = messages.front()["role"] == "system" ? 1 : 0;
  const auto request = std::ranges::lower_bound(requests, previous);
  if (request == requests.begin()) return false;
  const Conversation part =
      conversation.excerpt({{0, head}, {request[-1], request[-1] + 1}, {previous, index + 1}});
  const ChatTemplate::Chat chat(template_, part);
  const std::size_t from = mark_turn(part, chat, head + 1).learnt.front().end;
  const MarkedText turn = mark_turn(part, chat, part.messages.size() - 1);
  const auto [begin, end] = turn.learnt.front();
  const std::size_t reached = whole.learnt.back().end;
  if (from > begin || whole.text.compare(reached, end - from, turn.text, from, end - from) != 0)
    return false;
  check_answer(messages[index], index, turn);
  whole.learnt.push_back({reached + begin - from, reached + end - from});
  if (!turn.unwritten_ends.empty()) whole.unwritten_ends.push_back(whole.learnt.back().end);
  return true;
} catch (const Error& error) {
  if (error.code() != Code::kInvalidArgument) throw;
  return false;
}

void ChatFormat::mark_answers(const Conversation& conversation,
                              const std::function<bool(const MarkedText&)>& use) const {
  // So many answers in a row that the whole text shows as they are served vouch for the next.
  constexpr int kProven = 16;
  const ChatTemplate::Chat chat(template_, conversation);
  const std::size_t count = conversation.messages.size();
  std::vector<std::size_t> requests;
  std::vector<std::size_t> answers;
  for (std::size_t index = 0; index < count; ++index) {
    if (conversation.messages[index]["role"] == "user") requests.push_back(index);
    if (conversation.learnt[index]) answers.push_back(index);
  }
  if (answers.empty() && conversation.has_muted)
    refuse("every answer has weight 0, or is marked as not to be trained");
  if (answers.empty())
    refuse(
        "there is no assistant message to learn from; add one, or map its role with rename_roles");

  MarkedText whole{chat.render(count, false), {}};
  int in_a_row = 0;
  bool has_room = true;
  for (std::size_t at = 0; at < answers.size(); ++at) {
    const std::size_t index = answers[at];
    const bool is_last = index == answers.back();
    note_progress();
    if (!is_last &&
        (!has_room || (in_a_row >= kProven &&
                       mark_nearby(conversation, requests, answers[at - 1], index, whole))))
      continue;
    MarkedText turn = mark_turn(conversation, chat, index);
    const Span answer = turn.learnt.front();
    const bool is_in_whole =
        whole.text.starts_with(std::string_view(turn.text).substr(0, answer.end));
    if (!is_in_whole || whole.learnt.empty())
      check_kept(conversation, is_in_whole ? count : index + 1,
                 is_in_whole ? whole.text : turn.text);
    check_answer(conversation.messages[index], index, turn);
    in_a_row = is_in_whole ? in_a_row + 1 : 0;
    if (is_in_whole) {
      whole.learnt.push_back(answer);
      std::ranges::copy(turn.unwritten_ends, std::back_inserter(whole.unwritten_ends));
    } else {
      has_room = use(with_last_end(std::move(turn)));
    }
  }
  if (!whole.learnt.empty()) use(with_last_end(std::move(whole)));
}

MarkedText ChatFormat::mark_everything(const Conversation& conversation) const {
  if (conversation.has_muted)
    refuse("weight 0 needs assistant_only_loss, or for a completion completion_only_loss");
  const ChatTemplate::Chat chat(template_, conversation);
  const std::size_t count = conversation.messages.size();
  std::string text = chat.render(count, false);
  // A template may write the system message only into a prompt.
  if (conversation.learnt.back() && text.find(sure_text(conversation.messages.front())) == kNowhere)
    text = with_last_end(mark_turn(conversation, chat, count - 1)).text;
  check_kept(conversation, count, text);
  if (!template_ends_turns_ && !text.ends_with(end_of_turn_))
    text = text.substr(0, trimmed_size(text)) + end_of_turn_;
  return {text, {{0, text.size()}}};
}

std::string ChatFormat::prompt(const Conversation& conversation) const {
  // Leaving out a last answer lets a file of training rows serve as prompts.
  std::size_t count = conversation.messages.size();
  if (count > 1 && conversation.messages.back()["role"] == "assistant") --count;
  std::string text = ChatTemplate::Chat(template_, conversation).render(count, true);
  check_kept(conversation, count, text);
  return text;
}

}  // namespace hone::data
