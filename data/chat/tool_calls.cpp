#include "data/chat/tool_calls.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <optional>

#include "common/base/text.h"

namespace hone::data {
namespace {

using Calls = std::vector<ToolCall>;
using Value = nlohmann::json;

// Moves past the next `mark`, or else to the end.
bool skip_past(std::string_view& text, std::string_view mark) {
  const std::size_t at = text.find(mark);
  text = at == std::string_view::npos ? "" : text.substr(at + mark.size());
  return at != std::string_view::npos;
}

// Takes what comes before the next `mark`, and moves past that.
std::optional<std::string_view> take_until(std::string_view& text, std::string_view mark) {
  const std::string_view before = text.substr(0, text.find(mark));
  return skip_past(text, mark) ? std::optional(before) : std::nullopt;
}

std::string take_name(std::string_view& text) {
  const auto end = std::ranges::find_if_not(text, [](char letter) {
    return absl::ascii_isalnum(letter) || letter == '_' || letter == '-' || letter == '.';
  });
  std::string name(text.begin(), end);
  text.remove_prefix(name.size());
  return name;
}

// The place of the first of `ends` outside all brackets and quotes; the size if there is none.
std::size_t find_outside(std::string_view text, std::string_view ends) {
  char quote = 0;
  for (std::size_t at = 0, depth = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (quote) {
      if (letter == '\\') ++at;
      if (letter == quote) quote = 0;
    } else if (depth == 0 && ends.find(letter) != std::string_view::npos) {
      return at;
    } else if (letter == '"' || letter == '\'') {
      quote = letter;
    } else if (letter == '(' || letter == '[' || letter == '{') {
      ++depth;
    } else if ((letter == ')' || letter == ']' || letter == '}') && depth > 0) {
      --depth;
    }
  }
  return text.size();
}

// What the brackets hold that the text opens with. It moves past them.
std::optional<std::string_view> take_enclosed(std::string_view& text, std::string_view brackets) {
  if (!text.starts_with(brackets.front())) return std::nullopt;
  const std::string_view inner = text.substr(1, find_outside(text.substr(1), brackets.substr(1)));
  if (inner.size() + 2 > text.size()) return std::nullopt;
  text.remove_prefix(inner.size() + 2);
  return inner;
}

Value json_or_text(std::string_view text) {
  try {
    return parse_json<Value>(stripped(text), "");
  } catch (const Error&) {
    return stripped(text);
  }
}

// `a=1, b="x"` or `a:1,b:"x"`
Value listed_arguments(std::string_view text) {
  Value arguments = Value::object();
  while (!stripped(text).empty()) {
    const std::string_view item = text.substr(0, find_outside(text, ","));
    const std::size_t sign = find_outside(item, ":=");
    arguments[std::string(stripped(item.substr(0, sign)))] =
        json_or_text(item.substr(std::min(sign + 1, item.size())));
    text.remove_prefix(std::min(item.size() + 1, text.size()));
  }
  return arguments;
}

// Qwen3.5: <function=f><parameter=a>1</parameter></function>
Calls tagged_calls(std::string_view text) {
  Calls calls;
  while (skip_past(text, "<function=")) {
    ToolCall call{take_name(text), Value::object()};
    auto body = take_until(text, "</function>");
    while (body && skip_past(*body, "<parameter=")) {
      const std::string key(take_until(*body, ">").value_or(""));
      call.arguments[key] = json_or_text(take_until(*body, "</parameter>").value_or(""));
    }
    if (body) calls.push_back(call);
  }
  return calls;
}

// gpt-oss and Mistral: a mark, the name, and after another mark the arguments in JSON.
Calls marked_calls(std::string_view text, std::string_view before_name,
                   std::string_view before_arguments) {
  Calls calls;
  while (skip_past(text, before_name)) {
    const std::string name = take_name(text);
    if (name.empty() || !skip_past(text, before_arguments)) continue;
    text = stripped(text);
    if (const auto members = take_enclosed(text, "{}"))
      calls.push_back({name, json_or_text(fmt::format("{{{}}}", *members))});
  }
  return calls;
}

// Gemma 4: call:f{a:1,b:<|"|>x<|"|>}
Calls gemma_calls(std::string_view text) {
  constexpr std::string_view kQuote = R"(<|"|>)";
  std::string quoted;
  for (bool is_inside = false; !text.empty(); is_inside = !is_inside) {
    const std::string piece(text.substr(0, text.find(kQuote)));
    quoted += is_inside ? Value(piece).dump() : piece;
    skip_past(text, kQuote);
  }
  Calls calls;
  for (text = quoted; skip_past(text, "tool_call>call:");) {
    const std::string name = take_name(text);
    if (const auto members = take_enclosed(text, "{}"))
      calls.push_back({name, listed_arguments(*members)});
  }
  return calls;
}

// OLMo 3: <function_calls>f(a=1)</function_calls>
Calls pythonic_calls(std::string_view text) {
  Calls calls;
  for (skip_past(text, "<function_calls>"); !text.empty();) {
    text = stripped(text);
    const std::string name = take_name(text);
    const auto members = take_enclosed(text, "()");
    if (!members) break;
    calls.push_back({name, listed_arguments(*members)});
  }
  return calls;
}

void collect_calls(const Value& value, Calls& calls) {
  for (const char* key : {"arguments", "parameters"}) {
    if (!value.contains(key) || !value.contains("name") || !value["name"].is_string()) continue;
    const Value& given = value[key];
    calls.push_back(
        {value["name"], given.is_string() ? json_or_text(given.get<std::string>()) : given});
    return;
  }
  if (!value.is_structured()) return;
  for (const Value& inner : value) collect_calls(inner, calls);
}

// Most others: {"name": "f", "arguments": {"a": 1}}
Calls json_calls(std::string_view text) {
  Calls calls;
  for (std::size_t at = text.find('{'); at != std::string_view::npos; at = text.find('{')) {
    text.remove_prefix(at);
    if (const auto members = take_enclosed(text, "{}")) {
      collect_calls(json_or_text(fmt::format("{{{}}}", *members)), calls);
    } else {
      text.remove_prefix(1);
    }
  }
  return calls;
}

}  // namespace

std::vector<ToolCall> parse_tool_calls(std::string_view answer) {
  for (const std::string_view end_of_reasoning : {"</think>", "[/THINK]", "<channel|>"}) {
    if (const std::size_t at = answer.rfind(end_of_reasoning); at != std::string_view::npos)
      answer.remove_prefix(at + end_of_reasoning.size());
  }
  for (const Calls& calls :
       {tagged_calls(answer), marked_calls(answer, "to=functions.", "<|message|>"),
        marked_calls(answer, "[TOOL_CALLS]", "[ARGS]"), gemma_calls(answer),
        pythonic_calls(answer)}) {
    if (!calls.empty()) return calls;
  }
  return json_calls(answer);
}

}  // namespace hone::data
