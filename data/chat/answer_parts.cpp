#include "data/chat/answer_parts.h"

#include <algorithm>
#include <array>

namespace hone::data {
namespace {

using namespace std::string_view_literals;

constexpr std::array kReasoningMarks = {std::pair("<think>"sv, "</think>"sv),
                                        std::pair("[THINK]"sv, "[/THINK]"sv),
                                        std::pair("<|channel>thought"sv, "<channel|>"sv)};
constexpr std::array kCallMarks = {"<tool_call"sv, "<|tool_call"sv,      "[TOOL_CALLS]"sv,
                                   "<function="sv, "<function_calls>"sv, "<|python_tag|>"sv};
constexpr std::string_view kBlanks = " \t\r\n";

std::string_view after_blanks(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kBlanks), text.size()));
}

std::string_view before_blanks(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

// Where the mark is; or in a text that goes on, where it may be beginning. Else the size.
std::size_t place_of(std::string_view text, std::string_view mark, bool is_whole) {
  if (const std::size_t at = text.find(mark); at != std::string_view::npos) return at;
  std::size_t length = is_whole ? 0 : std::min(text.size(), mark.size() - 1);
  while (!text.ends_with(mark.substr(0, length))) --length;
  return text.size() - length;
}

template <class Marks>
std::string_view before_any(std::string_view text, const Marks& marks, bool is_whole) {
  std::size_t end = text.size();
  for (const std::string_view mark : marks) end = std::min(end, place_of(text, mark, is_whole));
  return text.substr(0, end);
}

void take_channels(std::string_view text, bool is_whole, AnswerParts& parts) {
  constexpr std::string_view kBody = "<|message|>";
  for (std::size_t at = text.find(kBody); at != std::string_view::npos; at = text.find(kBody)) {
    const std::string_view header = text.substr(0, at);
    text.remove_prefix(at + kBody.size());
    const std::string_view body = text.substr(0, place_of(text, "<|end|>", is_whole));
    text.remove_prefix(body.size());
    if (header.find("to=") != std::string_view::npos) continue;
    (header.find("analysis") == std::string_view::npos ? parts.content : parts.reasoning) += body;
  }
}

}  // namespace

AnswerSplitter::AnswerSplitter(std::string_view prompt_end, std::set<std::string> tools,
                               std::vector<std::string> stops)
    : has_channels_(prompt_end.ends_with("<|start|>assistant")),
      tools_(std::move(tools)),
      stops_(std::move(stops)) {
  for (const auto& [open, close] : kReasoningMarks) {
    if (before_blanks(prompt_end).ends_with(open)) open_until_ = close;
  }
}

AnswerParts AnswerSplitter::split(std::string_view text, bool is_whole) const {
  text = before_any(text, stops_, is_whole);
  AnswerParts parts;
  if (has_channels_) {
    take_channels(text, is_whole, parts);
    if (is_whole && !tools_.empty() && text.find("to=functions.") != std::string_view::npos)
      parts.calls = parse_tool_calls(text);
  } else {
    take_content(take_reasoning(text, is_whole, parts), is_whole, parts);
  }
  return parts;
}

std::string_view AnswerSplitter::take_reasoning(std::string_view text, bool is_whole,
                                                AnswerParts& parts) const {
  std::string_view close = open_until_;
  std::string_view rest = after_blanks(text);
  for (const auto& [opening, closing] : kReasoningMarks) {
    if (!is_whole && opening.starts_with(rest)) return "";
    if (!close.empty() || !rest.starts_with(opening)) continue;
    close = closing;
    rest = after_blanks(rest.substr(opening.size()));
  }
  if (close.empty()) return text;
  const std::size_t end = place_of(rest, close, is_whole);
  parts.reasoning = before_blanks(rest.substr(0, end));
  return after_blanks(rest.substr(std::min(end + close.size(), rest.size())));
}

void AnswerSplitter::take_content(std::string_view text, bool is_whole, AnswerParts& parts) const {
  if (tools_.empty()) {
    parts.content = text;
    return;
  }
  // Llama 3 writes a call as bare JSON, which only the name of a tool tells from an answer.
  const bool is_bare = after_blanks(text).starts_with('{') || after_blanks(text).starts_with('[');
  const std::string_view before = is_bare ? "" : before_any(text, kCallMarks, is_whole);
  if (is_whole) parts.calls = parse_tool_calls(text.substr(before.size()));
  if (is_bare)
    std::erase_if(parts.calls, [&](const ToolCall& call) { return !tools_.contains(call.name); });
  parts.content = is_whole && parts.calls.empty() ? text : before_blanks(before);
}

}  // namespace hone::data
