#include "data/conversation.h"

#include <algorithm>

#include "common/text.h"

namespace hone::data {
namespace {

using Kind = Shape::Kind;

Json as_list(Json value) {
  value = unquoted(std::move(value));
  return value.is_array() ? value : Json::array({value});
}

// OpenAI's older form and ShareGPT give the function alone.
Json wrapped(const Json& tool) {
  return tool.contains("function") ? tool : Json{{"type", "function"}, {"function", tool}};
}

Json read_calls(Json given, bool wrap) {
  Json calls = as_list(std::move(given));
  for (Json& call : calls) {
    call = unquoted(std::move(call));
    if (tool_name(call).empty()) refuse("a tool call must be an object with a name");
    Json& function = call.contains("function") ? call["function"] : call;
    if (function.contains("arguments")) function["arguments"] = unquoted(function["arguments"]);
    if (wrap) call = wrapped(call);
  }
  return calls;
}

// Leaves the text of the parts in `content`, and their reasoning beside it.
void join_parts(Json& message) {
  std::string text;
  std::string reasoning;
  for (const Json& item : message["content"]) {
    Fields part(item.is_string() ? Json{{"text", item}} : item, "content");
    const auto type = part.get<std::string>("type", "text");
    if (type == "thinking" || type == "reasoning") {
      reasoning += part.require<std::string>(part.find<Json>(type) ? type : "text");
    } else if (type == "text" || type == "input_text" || type == "output_text") {
      text += part.require<std::string>("text");
    } else {
      refuse("this model reads only text, not a part of type {}", type);
    }
  }
  message["content"] = text;
  if (!reasoning.empty()) message["reasoning_content"] = reasoning;
}

Json read_message(Json given, const RowForm& form) {
  given = unquoted(std::move(given));
  if (!given.is_object())
    refuse("expected an object with role and content, got {}", given.type_name());
  Json message = {{"role", nullptr}, {"content", nullptr}};
  for (auto& [key, value] : given.get_ref<TypedRow&>()) {
    if (!value.is_null()) message[form.name_in_message(key)] = std::move(value);
  }
  const auto refuse_missing = [&](const char* field) {
    if (given.contains(field) && given[field].is_null()) refuse("{} is null", field);
    std::vector<std::string> keys;
    for (const auto& item : given.items()) keys.push_back(item.key());
    refuse("{} is missing among [{}]; rename_columns maps a field to it", field,
           fmt::join(keys, ", "));
  };

  if (message["role"].is_null()) refuse_missing("role");
  const std::string role = form.role(text_of(message["role"], "role"));
  message["role"] = role == "function_call" ? "assistant" : role;
  if (role == "function_call") {
    message["tool_calls"] = read_calls(std::exchange(message["content"], ""), true);
  } else if (message.contains("tool_calls")) {
    const bool is_older_form = message["tool_calls"].is_object();
    message["tool_calls"] = read_calls(std::move(message["tool_calls"]), is_older_form);
    if (message["tool_calls"].empty()) message.erase("tool_calls");
  }

  if (message["content"].is_null()) {
    // Text under another name must not become an empty turn.
    if (!message.contains("tool_calls") && role != "tool") refuse_missing("content");
    message["content"] = "";
  }
  if (message["content"].is_array()) join_parts(message);
  if (!message["content"].is_string()) message["content"] = text_of(message["content"], "content");
  // Templates know it under either name.
  if (message.contains("reasoning_content")) {
    const std::string reasoning = text_of(message["reasoning_content"], "reasoning_content");
    message["reasoning_content"] = reasoning;
    message["thinking"] = reasoning;
  }
  return message;
}

bool holds_messages(const Json& fields, const std::string& field) {
  const Json value = unquoted(fields.value(field, Json()));
  return value.is_array() && !value.empty() && value[0].contains("role") &&
         value[0].contains("content");
}

struct Builder {
  Json& fields;
  const RowForm& form;
  Conversation conversation;

  void add(const char* role, std::string text) {
    conversation.messages.push_back({{"role", role}, {"content", std::move(text)}});
    conversation.learnt.push_back(conversation.messages.back()["role"] == "assistant");
  }

  void add_list(const std::string& field, bool learn_answers) {
    Json list = unquoted(std::move(fields[field]));
    if (!list.is_array() || list.empty()) refuse("{} must be a list of messages", field);
    for (std::size_t index = 0; index < list.size(); ++index) {
      try {
        Json& message =
            conversation.messages.emplace_back(read_message(std::move(list[index]), form));
        const Json weight = message.value("weight", Json(1));
        const bool is_on = weight == 1 || weight == true;
        if (!is_on && weight != 0 && weight != false) refuse("weight must be 0 or 1");
        message.erase("weight");
        conversation.has_muted |= !is_on && message["role"] == "assistant";
        conversation.learnt.push_back(learn_answers && is_on && message["role"] == "assistant");
      } catch (const Error& error) {
        refuse("{}[{}]: {}", field, index, error.what());
      }
    }
  }

  // A field that holds either one message's text or a list of messages.
  void add_side(const std::string& field, bool is_answer, bool learn_answers) {
    if (!fields.contains(field)) return;
    if (fields[field].is_array() && !fields[field].empty() && !fields[field][0].is_number())
      return add_list(field, learn_answers);
    add(is_answer ? "assistant" : "user", text_of(fields[field], field));
  }

  void add_alpaca() {
    const Json history = unquoted(fields.value("history", Json::array()));
    for (const Json& pair : history) {
      if (!pair.is_array() || pair.size() != 2)
        refuse("history must be a list of [instruction, output] pairs");
      add("user", text_of(pair[0], "history"));
      add("assistant", text_of(pair[1], "history"));
    }
    std::string request = text_of(fields["instruction"], "instruction");
    if (fields.contains("input"))
      request += (request.empty() ? "" : "\n") + text_of(fields["input"], "input");
    add("user", request);
    if (fields.contains("output")) add("assistant", text_of(fields["output"], "output"));
  }

  void add_system() {
    if (!fields.contains("system") || conversation.messages.front()["role"] == "system") return;
    conversation.messages.insert(
        conversation.messages.begin(),
        Json{{"role", "system"}, {"content", text_of(fields["system"], "system")}});
    conversation.learnt.insert(conversation.learnt.begin(), false);
  }

  void add_variables(bool is_share_gpt) {
    Json& variables = conversation.variables;
    if (fields.contains("chat_template_kwargs"))
      variables = unquoted(fields["chat_template_kwargs"]);
    if (!variables.is_object()) refuse("chat_template_kwargs must be an object");
    for (const std::string field : {"functions", "tools", "documents"}) {
      if (!fields.contains(field)) continue;
      Json list = as_list(fields[field]);
      for (Json& item : list) {
        item = unquoted(std::move(item));
        if (field == "documents") continue;
        if (!item.is_object()) refuse("{} must be a list of objects", field);
        if (is_share_gpt || field == "functions") item = wrapped(item);
      }
      if (!list.empty()) variables[field == "documents" ? field : "tools"] = list;
    }
  }
};

}  // namespace

Conversation to_conversation(Row row, const RowForm& form, bool learn_prompts) {
  Builder builder{row.fields, form, {}};
  const std::vector<std::string>& required = row.shape->required;
  if (row.shape->kind == Kind::kAlpaca) {
    builder.add_alpaca();
  } else if (required.size() == 1) {
    builder.add_list(required.front(), true);
  } else {
    // One side alone may be JSON that is to be read or written.
    if (std::ranges::all_of(
            required, [&](const std::string& side) { return holds_messages(row.fields, side); })) {
      for (const std::string& side : required) row.fields[side] = unquoted(row.fields[side]);
    }
    builder.add_side(required.front(), false, learn_prompts);
    builder.add_side(required.back(), true, true);
  }
  builder.add_system();
  builder.add_variables(row.shape->kind == Kind::kShareGpt);
  return std::move(builder.conversation);
}

bool is_tool_result(const Json& message) {
  const auto& role = message["role"].get_ref<const std::string&>();
  return role == "tool" || role == "ipython" || role == "function";
}

std::string_view visible_text(const Json& message) {
  const std::string_view text = message["content"].get_ref<const std::string&>();
  const std::size_t end = text.rfind(kEndOfThink);
  const bool reasons = end != std::string_view::npos && message["role"] == "assistant";
  return stripped(reasons ? text.substr(end + kEndOfThink.size()) : text);
}

std::string_view reasoning_of(const Json& message) {
  if (message.contains("reasoning_content"))
    return stripped(message["reasoning_content"].get_ref<const std::string&>());
  std::string_view text = stripped(message["content"].get_ref<const std::string&>());
  if (text.starts_with(kThink)) text.remove_prefix(kThink.size());
  const std::size_t end = text.find(kEndOfThink);
  return end == std::string_view::npos ? "" : stripped(text.substr(0, end));
}

std::optional<Conversation> with_traceable_tools(const Conversation& conversation) {
  const auto uses_tools = [](const Json& message) {
    return is_tool_result(message) || message.contains("tool_calls");
  };
  if (std::ranges::none_of(conversation.messages, uses_tools)) return std::nullopt;
  Conversation copy = conversation;
  int count = 0;
  const auto word = [&] { return fmt::format("traced{}word", ++count); };
  for (Json& message : copy.messages) {
    if (is_tool_result(message)) message["content"] = word();
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"])
      (call.contains("function") ? call["function"] : call)["name"] = word();
  }
  return copy;
}

std::string tool_name(const Json& tool) {
  const Json& function = tool.contains("function") ? tool["function"] : tool;
  return function.contains("name") && function["name"].is_string()
             ? function["name"].get<std::string>()
             : "";
}

}  // namespace hone::data
