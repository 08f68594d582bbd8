#include "data/rows/conversation.h"

#include <algorithm>
#include <cmath>

#include "common/base/text.h"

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

// A whole number beyond 64 bits is read as a double, which keeps only its first digits.
void refuse_rounded_numbers(const Json& value) {
  constexpr std::size_t kLongestExact = std::size("1.23456789012345e+22") - 1;
  if (value.is_structured()) {
    for (const Json& item : value) refuse_rounded_numbers(item);
  } else if (value.is_number_float()) {
    const double size = std::abs(value.get<double>());
    if (size >= 0x1p63 && fmt::to_string(size).size() > kLongestExact)
      refuse("the number {} has more digits than can be kept; put it in quotes", value.dump());
  }
}

// An object stays one, and so does its JSON text, which some files have quoted twice.
Json checked_arguments(const Json& given) {
  Json text = given;
  while (text.is_string()) {
    const auto& typed = text.get_ref<const std::string&>();
    if (stripped(typed).empty()) return Json::object();
    if (!Json::accept(typed)) refuse("the arguments of a tool call are not valid JSON");
    Json inner = parse_json(typed, "arguments");
    refuse_rounded_numbers(inner);
    if (inner.is_object()) return text;
    text = std::move(inner);
  }
  if (text.is_null()) return Json::object();
  if (!text.is_object())
    refuse("the arguments of a tool call must be a JSON object, got {}", text.type_name());
  refuse_rounded_numbers(text);
  return text;
}

// Llama 3, LangChain and Anthropic each have their own name for a call's arguments. Those under a
// name that is not known must not become a call without any.
void gather_arguments(Json& function) {
  const auto is_empty = [](const Json& value) {
    return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
  };
  if (!is_empty(function.value("arguments", Json()))) return;
  const Json given = function;
  for (const auto& [key, value] : given.items()) {
    const std::string name = plain_name(key);
    if (key == "arguments" || is_empty(value)) continue;
    if (name == "arguments" || name == "parameters" || name == "args" || name == "input") {
      function.erase(key);
      function["arguments"] = value;
      return;
    }
  }
  for (const auto& [key, value] : function.items()) {
    if (!is_empty(value) && unquoted(value).is_object() && key != "arguments")
      refuse("a tool call has no arguments, but has '{}'; if those are meant, rename it", key);
  }
}

Json read_calls(Json given, bool wrap) {
  Json calls = as_list(std::move(given));
  for (Json& call : calls) {
    call = unquoted(std::move(call));
    if (tool_name(call).empty()) refuse("a tool call must be an object with a name");
    Json& function = function_of(call);
    gather_arguments(function);
    if (function.contains("arguments"))
      function["arguments"] = checked_arguments(function["arguments"]);
    if (wrap) call = wrapped(call);
  }
  return calls;
}

// Takes out the marks of OpenAI, Axolotl, LLaMA-Factory, ms-swift and torchtune, and returns
// whether they leave it to be learnt.
bool take_marks(Json& message) {
  if (message.contains("train_detail") || message.contains("training_detail"))
    refuse("train_detail marks parts of an answer, and Hone learns an answer whole or not at all");
  bool is_learnt = !is_bad_verdict(message.value("label", Json()));
  for (const std::string key : {"weight", "train", "training", "loss", "loss_weight", "masked"}) {
    if (message.value(key, Json()).is_null()) continue;
    const std::optional<bool> is_set = truth_of(message[key]);
    if (!is_set) refuse("{} must be 0 or 1", key);
    is_learnt &= *is_set != (key == "masked");
    message.erase(key);
  }
  return is_learnt;
}

// Leaves the text of the parts in `content`, and their reasoning beside it.
void join_parts(Json& message, const RowForm& form) {
  std::string text;
  std::string reasoning;
  Json calls = Json::array();
  for (Json& item : message["content"]) {
    if (item.is_object() && message["role"] == "assistant") {
      if (!take_marks(item))
        refuse(
            "a part is marked as not to be learnt, and Hone learns an answer whole or not at all");
    }
    Fields part(item.is_string() ? Json{{"text", item}} : item, "content");
    const auto type = part.get<std::string>("type", "text");
    // LLaMA-Factory's parts have a `value`.
    const char* text_key = part.mentions("value") && !part.mentions("text") ? "value" : "text";
    if (type == "thinking" || type == "reasoning") {
      if (message["role"] != "assistant")
        refuse("only an answer can have a part of type {}; write it into the text", type);
      reasoning += part.require<std::string>(part.find<Json>(type) ? type : text_key);
    } else if (type == "text" || type == "input_text" || type == "output_text") {
      text += part.require<std::string>(text_key);
    } else if (type == "tool_call" && part.mentions("value")) {
      for (Json& call : read_calls(part.require<Json>("value"), true))
        calls.push_back(std::move(call));
    } else {
      form.refuse_media("a part of type " + type);
    }
  }
  message["content"] = text;
  if (!reasoning.empty()) message["reasoning_content"] = reasoning;
  for (Json& call : calls) message["tool_calls"].push_back(std::move(call));
}

bool is_list_of_parts(const Json& content) {
  return content.is_array() && !content.empty() &&
         std::ranges::all_of(content, [](const Json& item) {
           return item.contains("type") && item["type"].is_string() &&
                  item["type"].get_ref<const std::string&>().ends_with("text") &&
                  (item.contains("text") || item.contains("value"));
         });
}

// ShareGPT has the call where an answer has its text, and any reasoning before it.
void move_call_out_of_content(Json& message) {
  Json call = std::exchange(message["content"], "");
  if (call.is_string() && stripped(call.get_ref<const std::string&>()).starts_with(kThink)) {
    const std::string text = call;
    if (const std::size_t end = text.find(kEndOfThink); end != std::string::npos) {
      message["content"] = text.substr(0, end + kEndOfThink.size());
      call = text.substr(end + kEndOfThink.size());
    }
  }
  message["tool_calls"] = read_calls(std::move(call), true);
}

// A tool's result that is a list or an object also goes into `structured`.
Json read_message(Json given, const RowForm& form, std::optional<Json>& structured) {
  given = unquoted(std::move(given));
  if (!given.is_object())
    refuse("expected an object with role and content, got {}", given.type_name());
  constexpr std::size_t kMostFields = 1000;
  if (given.size() > kMostFields) refuse("it has more than {} fields", kMostFields);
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
    move_call_out_of_content(message);
  } else if (message.contains("tool_calls")) {
    const bool is_older_form = message["tool_calls"].is_object();
    message["tool_calls"] = read_calls(std::move(message["tool_calls"]), is_older_form);
    if (message["tool_calls"].empty()) message.erase("tool_calls");
  }

  // Gemma 4's own form.
  if (!message.value("tool_responses", Json()).empty())
    refuse("tool_responses would be learnt with the answer; make each a message of the role tool");

  if (message["content"].is_null()) {
    // Text under another name must not become an empty turn.
    if (!message.contains("tool_calls") && role != "tool") refuse_missing("content");
    message["content"] = "";
  }
  if (is_tool_result(message) && !message["content"].is_string() &&
      !is_list_of_parts(message["content"])) {
    refuse_rounded_numbers(message["content"]);
    if (message["content"].is_structured()) structured = message["content"];
    message["content"] = python_json(message["content"]);
  }
  if (message["content"].is_array()) join_parts(message, form);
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
        std::optional<Json> structured;
        Json& message = conversation.messages.emplace_back(
            read_message(std::move(list[index]), form, structured));
        if (structured)
          conversation.structured_results[conversation.messages.size() - 1] =
              *std::move(structured);
        const bool is_on = take_marks(message);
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
    add(is_answer ? "assistant" : "user",
        is_answer ? text_of(fields[field], field) : request_of(fields, field));
  }

  void add_alpaca(const std::string& answer) {
    const Json history = unquoted(fields.value("history", Json::array()));
    for (const Json& pair : history) {
      if (!pair.is_array() || pair.size() != 2)
        refuse("history must be a list of [instruction, output] pairs");
      add("user", text_of(pair[0], "history"));
      add("assistant", text_of(pair[1], "history"));
    }
    add("user", request_of(fields, "instruction"));
    if (fields.contains(answer)) add("assistant", text_of(fields[answer], answer));
  }

  void add_system() {
    const char* field = fields.contains("system") ? "system" : "system_prompt";
    if (!fields.contains(field) || conversation.messages.front()["role"] == "system") return;
    for (auto& [index, result] : std::exchange(conversation.structured_results, {}))
      conversation.structured_results[index + 1] = std::move(result);
    conversation.messages.insert(
        conversation.messages.begin(),
        Json{{"role", "system"}, {"content", text_of(fields[field], field)}});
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
    builder.add_alpaca(required.back());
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
  copy.structured_results.clear();
  int count = 0;
  const auto word = [&] { return fmt::format("traced{}word", ++count); };
  for (Json& message : copy.messages) {
    if (is_tool_result(message)) message["content"] = word();
    if (!message.contains("tool_calls")) continue;
    for (Json& call : message["tool_calls"]) function_of(call)["name"] = word();
  }
  return copy;
}

Conversation Conversation::excerpt(std::initializer_list<Range> ranges) const {
  Conversation part{.variables = variables};
  for (const auto& [from, to] : ranges) {
    for (std::size_t index = from; index < to; ++index) {
      if (structured_results.contains(index))
        part.structured_results[part.messages.size()] = structured_results.at(index);
      part.messages.push_back(messages[index]);
      part.learnt.push_back(learnt[index]);
    }
  }
  return part;
}

Json& function_of(Json& call) { return call.contains("function") ? call["function"] : call; }

std::string tool_name(const Json& tool) {
  const Json& function = tool.contains("function") ? tool["function"] : tool;
  return function.contains("name") && function["name"].is_string()
             ? function["name"].get<std::string>()
             : "";
}

}  // namespace hone::data
