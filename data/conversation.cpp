#include "data/conversation.h"

#include <absl/strings/ascii.h>

#include <algorithm>

namespace hone::data {
namespace {

// Many files hold nested JSON as a string.
Json unquoted(const Json& value) {
  if (!value.is_string() || !Json::accept(value.get<std::string>())) return value;
  Json parsed = parse_json(value.get<std::string>(), "a quoted value");
  return parsed.is_structured() ? parsed : value;
}

std::string text_of(const Json& content, const std::string& place) {
  if (content.is_string()) return content;
  if (!content.is_array()) {
    refuse("{}: content must be a string or a list of parts, got {}", place, content.type_name());
  }
  std::string text;
  for (const Json& item : content) {
    Fields part(item, place + ".content");
    const auto type = part.get<std::string>("type", "text");
    if (type != "text")
      refuse("{}: this model reads only text, not a part of type {}", place, type);
    text += part.require<std::string>("text");
  }
  return text;
}

std::string role_of(Fields& message) {
  static const std::vector<std::string> kRoles = {"system", "developer", "user",    "assistant",
                                                  "tool",   "ipython",   "function"};
  const auto typed = message.require<std::string>("role");
  std::string role = absl::AsciiStrToLower(absl::StripAsciiWhitespace(typed));
  if (std::ranges::count(kRoles, role) == 0) {
    refuse("{}: the role '{}' is not one of {}", message.source(), typed, fmt::join(kRoles, ", "));
  }
  return role;
}

}  // namespace

bool has(const Json& row, const std::string& field) {
  return row.contains(field) && !row[field].is_null();
}

Conversation::Conversation(const Json& row) {
  if (has(row, "chat_template_kwargs")) variables = unquoted(row["chat_template_kwargs"]);
  if (!variables.is_object()) refuse("chat_template_kwargs must be an object");
  for (const char* field : {"tools", "documents"}) {
    if (has(row, field) && !row[field].empty()) variables[field] = unquoted(row[field]);
  }
}

void Conversation::append(const Json& row, const std::string& field, bool learn_answers,
                          const std::string& role) {
  Json list = row[field];
  if (list.is_string() && !role.empty()) list = Json::array({{{"role", role}, {"content", list}}});
  if (!list.is_array() || list.empty()) refuse("{} must be a list of messages", field);

  for (std::size_t index = 0; const Json& given : list) {
    Fields fields(given, fmt::format("{}[{}]", field, index++));
    Json message = {{"role", role_of(fields)},
                    {"content", text_of(fields.get<Json>("content", ""), fields.source())}};
    for (const auto& [key, value] : given.items()) {
      if (!message.contains(key) && !value.is_null() && key != "weight") message[key] = value;
    }
    message.erase("tool_calls");
    for (Json call : fields.get<std::vector<Json>>("tool_calls", {})) {
      Json& function = call.contains("function") ? call["function"] : call;
      if (function.contains("arguments")) function["arguments"] = unquoted(function["arguments"]);
      message["tool_calls"].push_back(call);
    }

    // Text under another name, such as `value`, must not become an empty turn.
    if (!has(given, "content") && !has(message, "tool_calls") && message["role"] != "tool") {
      refuse("{}: content is missing", fields.source());
    }

    const double weight = fields.get("weight", 1.0);
    if (weight != 0 && weight != 1) refuse("{}: weight must be 0 or 1", fields.source());
    learnt.push_back(learn_answers && weight == 1 && message["role"] == "assistant");
    messages.push_back(std::move(message));
  }
}

}  // namespace hone::data
