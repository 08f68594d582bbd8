#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "data/rows/row_form.h"

namespace hone::data {

inline constexpr std::string_view kThink = "<think>";
inline constexpr std::string_view kEndOfThink = "</think>";

// Messages in one form, whichever of the conversation-like shapes the row had.
struct Conversation {
  // Each has a lower-case `role` and a string `content`; tool arguments are objects, or their JSON
  // text.
  std::vector<Json> messages;
  // Of each message: whether it is an answer that is to be learnt.
  std::vector<bool> learnt;
  // For the template: the row's `tools`, `documents` and `chat_template_kwargs`.
  Json variables = Json::object();
  // By the index of their messages, the tools' results that were lists or objects. Their `content`
  // is their JSON text.
  std::map<std::size_t, Json> structured_results;
  // Whether an answer is marked as not to be learnt.
  bool has_muted = false;

  // The messages of each range, from its first index up to its second.
  using Range = std::pair<std::size_t, std::size_t>;
  Conversation excerpt(std::initializer_list<Range> ranges) const;
};

// The answers within a `prompt` are learnt only under `learn_prompts`.
Conversation to_conversation(Row row, const RowForm& form, bool learn_prompts = false);

bool is_tool_result(const Json& message);
// An answer's text without any reasoning that it opens with, and that reasoning, wherever it
// stands. Both are trimmed.
std::string_view visible_text(const Json& message);
std::string_view reasoning_of(const Json& message);

// A copy in which each tool call and result has a word that nothing else has, so that a render of
// it shows whether the template keeps them. Nothing if there are none.
std::optional<Conversation> with_traceable_tools(const Conversation& conversation);

// The object with the name and the arguments of a call.
Json& function_of(Json& call);

// Of a tool, or of a call of one; empty if it has none.
std::string tool_name(const Json& tool);

}  // namespace hone::data
