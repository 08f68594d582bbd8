#include "data/chat/chat_template.h"

#include <absl/strings/str_replace.h>

#include <csignal>
#include <cstring>
#include <ctime>
#include <ranges>

#include "common/base/limits.h"
#include "data/bridge/call.h"
#include "data/chat/built_in_templates.h"
#include "data/rows/image_references.h"
#include "data/tokenizers/tokenizer_files.h"

namespace hone::data {
namespace {

constexpr const char* kPartsAsText = "{%- set as_text = ";

bool mentions_images(const std::string& source) {
  return source.find("'image'") != std::string::npos ||
         source.find("\"image\"") != std::string::npos;
}

// Ends the process with SIGXCPU if this thread computes for limits::kTemplateSeconds while it
// lives. The library's fuel does not count the work within one instruction.
class TimeLimit {
 public:
  TimeLimit() { set(limits::kTemplateSeconds); }
  TimeLimit(const TimeLimit&) = delete;
  TimeLimit& operator=(const TimeLimit&) = delete;
  ~TimeLimit() { set(0); }

 private:
  static void set(int seconds) {
    thread_local const std::shared_ptr<void> kTimer = [] {
      sigevent event{.sigev_signo = SIGXCPU, .sigev_notify = SIGEV_SIGNAL};
      timer_t timer{};
      if (::timer_create(CLOCK_THREAD_CPUTIME_ID, &event, &timer) != 0)
        fail_with_errno("cannot make a timer");
      return std::shared_ptr<void>(timer, ::timer_delete);
    }();
    const itimerspec once{.it_value = {.tv_sec = seconds}};
    ::timer_settime(kTimer.get(), 0, &once, nullptr);
  }
};

constexpr const char* kSampleQuestion = "A sample question";
constexpr const char* kSampleAnswer = "A sample answer";

// A question, a call with these arguments, its result and an answer.
Conversation sample_with_tool(const Json& arguments, const Json& result) {
  const Json parameters = {
      {"type", "object"},
      {"properties", {{"key", {{"type", "string"}, {"description", "A key."}}}}},
      {"required", Json::array({"key"})}};
  const Json tool = {{"name", "sample"}, {"description", "A sample."}, {"parameters", parameters}};
  const Json call = {{"id", "sample123"},
                     {"type", "function"},
                     {"function", {{"name", "sample"}, {"arguments", arguments}}}};
  Conversation sample{
      .messages = {{{"role", "user"}, {"content", kSampleQuestion}},
                   {{"role", "assistant"}, {"content", ""}, {"tool_calls", Json::array({call})}},
                   {{"role", "tool"},
                    {"name", "sample"},
                    {"tool_call_id", "sample123"},
                    {"content", python_json(result)}},
                   {{"role", "assistant"}, {"content", kSampleAnswer}}},
      .variables = {{"tools", Json::array({{{"type", "function"}, {"function", tool}}})}}};
  if (result.is_structured()) sample.structured_results[2] = result;
  return sample;
}

// As Mistral's templates take it.
void put_reasoning_in_a_part(Json& message) {
  const std::string reasoning = message.value("reasoning_content", "");
  if (reasoning.empty()) return;
  Json& content = message["content"];
  if (content.is_string()) content = Json::array({{{"type", "text"}, {"text", content}}});
  content.insert(content.begin(), Json{{"type", "thinking"}, {"thinking", reasoning}});
}

}  // namespace

std::map<std::string, std::string> chosen_templates(const std::string& name_or_text) {
  if (name_or_text == "none") return {};
  if (name_or_text.find("{{") == std::string::npos) {
    const auto& built_in = built_in_templates();
    if (built_in.contains(name_or_text)) return {{kDefaultTemplate, built_in.at(name_or_text)}};
    refuse("chat_template: '{}' is not {}, none, a file or Jinja text", name_or_text,
           fmt::join(std::views::keys(built_in), ", "));
  }
  return {{kDefaultTemplate, name_or_text}};
}

std::string with_variable(const std::string& source, const std::string& name,
                          const std::string& value) {
  if (source.find(name) == std::string::npos) return source;
  return fmt::format("{{%- set {} = {} %}}\n{}", name, Json(value).dump(), source);
}

std::string taking_image_parts(const std::string& source, const std::string& mark) {
  if (mentions_images(source)) return source;
  const std::string text = kPartsAsText + std::string(R"(namespace(messages=[], content='') -%}
{%- for message in messages -%}
  {%- set as_text.content = message.content if message.content is string else '' -%}
  {%- for part in ([] if message.content is string else message.content or []) -%}
    {%- set as_text.content = as_text.content + ('<image>\n' if part.type == 'image' else part.text) -%}
  {%- endfor -%}
  {%- set as_text.messages = as_text.messages + [dict(message, content=as_text.content)] -%}
{%- endfor -%}
{%- set messages = as_text.messages %}
)");
  return absl::StrReplaceAll(text, {{std::string(kImageMark), mark}}) + source;
}

ChatTemplate::ChatTemplate(const std::string& source, const Json& variables, std::int64_t now,
                           bool sees_images)
    : source_(source), sees_images_(sees_images) {
  Reply reply("the chat template cannot be read");
  {
    const TimeLimit limit;
    handle_.reset(
        reply.check(hone_template_new(slice(source), slice(variables.dump()), now, reply.out())),
        hone_template_free);
  }
  study_turns();
  study_reasoning();
  study_tools();
}

void ChatTemplate::study_turns() {
  const Conversation plain{.messages = {{{"role", "user"}, {"content", kSampleQuestion}},
                                        {{"role", "assistant"}, {"content", kSampleAnswer}}}};
  // A template may fail without tools, or without reasoning.
  const Conversation with_tools{.messages = plain.messages,
                                .variables = sample_with_tool({}, {}).variables};
  Conversation with_reasoning = plain;
  with_reasoning.messages.back()["reasoning_content"] = "";
  std::string reason;
  for (const Conversation* sample : {&plain, &with_tools, &std::as_const(with_reasoning)}) {
    for (const bool parts : {false, true}) {
      wants_parts_ = parts;
      try {
        const Chat chat(*this, *sample);
        const std::string text = chat.render(2, false);
        const std::size_t at = text.rfind(kSampleAnswer);
        if (at == std::string::npos || text.find(kSampleQuestion) == std::string::npos)
          refuse("it leaves out the messages' text");
        answer_suffix_ = text.substr(at + std::strlen(kSampleAnswer));
        const std::string prompt = chat.render(1, true);
        const std::size_t asked = std::min(prompt.rfind(kSampleQuestion), prompt.size());
        prompt_prefix_ = prompt.substr(0, asked);
        prompt_suffix_ =
            prompt.substr(std::min(asked + std::strlen(kSampleQuestion), prompt.size()));
        const std::string history = chat.render(1, false);
        if (prompt.starts_with(history)) generation_prompt_ = prompt.substr(history.size());
        Conversation longer = *sample;
        longer.messages.push_back(longer.messages.front());
        const std::string later = Chat(*this, longer).render(3, false);
        const std::size_t answered = std::min(later.rfind(kSampleAnswer), later.size());
        between_turns_ = later.substr(answered, later.rfind(kSampleQuestion) - answered);
        return;
      } catch (const Error& error) {
        if (error.code() != Code::kInvalidArgument) throw;
        if (reason.empty()) reason = error.what();
      }
    }
  }
  refuse("the chat template cannot render a question and its answer: {}", reason);
}

std::string ChatTemplate::try_render(const Conversation& conversation, std::size_t count) const
    try {
  return Chat(*this, conversation).render(count, false);
} catch (const Error& error) {
  if (error.code() != Code::kInvalidArgument) throw;
  return "";
}

void ChatTemplate::study_reasoning() {
  const std::string thought = "tracedthought";
  const Conversation sample{.messages = {{{"role", "user"}, {"content", kSampleQuestion}},
                                         {{"role", "assistant"},
                                          {"content", kSampleAnswer},
                                          {"reasoning_content", thought},
                                          {"thinking", thought}}}};
  if (try_render(sample, 2).find(thought) != std::string::npos) return;
  wants_reasoning_part_ = true;
  const std::string text = try_render(sample, 2);
  // A template that knows no parts may print their list.
  wants_reasoning_part_ =
      text.find(thought) != std::string::npos && text.find(kSampleAnswer) != std::string::npos &&
      text.find("'type'") == std::string::npos && text.find("\"type\"") == std::string::npos;
}

void ChatTemplate::study_tools() {
  const auto shows = [&](const Json& arguments, const Json& result, std::string_view piece) {
    return try_render(sample_with_tool(arguments, result), 4).find(piece) != std::string::npos;
  };
  const Json arguments = {{"key", "tracedvalue"}};
  const std::string text = python_json(arguments);
  const bool takes_objects = shows(arguments, 0, "tracedvalue");
  if (!takes_objects || shows(arguments, 0, "{'key': 'tracedvalue'}")) {
    arguments_ = takes_objects ? Arguments::kAsGiven : Arguments::kText;
    if (!shows(text, 0, text)) arguments_ = Arguments::kObject;
  }

  takes_lists_ = takes_objects_ = true;
  takes_lists_ = shows(arguments, Json::array({"traceditem", "more"}), "traceditem") &&
                 !shows(arguments, Json::array({"traceditem", "more"}), "traceditemmore");
  takes_objects_ = shows(arguments, {{"key", "traceditem"}}, "traceditem");

  const std::string call = try_render(sample_with_tool(arguments, 0), 2);
  call_suffix_ = call.substr(std::min(call.rfind("tracedvalue"), call.size()));
}

// Whether the text has a mark, and the template a way of its own to write an image.
bool ChatTemplate::writes_images(const Json& content) const {
  return content.is_string() &&
         content.get_ref<const std::string&>().find(kImageMark) != std::string::npos &&
         mentions_images(source_) && !source_.starts_with(kPartsAsText);
}

Json ChatTemplate::as_read(Json message, const Json* structured) const {
  if (structured && (structured->is_array() ? takes_lists_ : takes_objects_)) {
    message["content"] = *structured;
  } else if (sees_images_ && (wants_parts_ || writes_images(message["content"]))) {
    message["content"] = as_parts(message["content"].get<std::string>());
  } else if (wants_parts_) {
    message["content"] = Json::array({{{"type", "text"}, {"text", message["content"]}}});
  }
  if (wants_reasoning_part_ && message["role"] == "assistant") put_reasoning_in_a_part(message);
  if (!message.contains("tool_calls")) return message;
  for (Json& call : message["tool_calls"]) {
    Json& function = function_of(call);
    if (!function.contains("arguments")) continue;
    Json& arguments = function["arguments"];
    if (arguments_ == Arguments::kObject) arguments = unquoted(std::move(arguments));
    if (arguments_ == Arguments::kText && !arguments.is_string())
      arguments = python_json(arguments);
  }
  return message;
}

ChatTemplate::Chat::Chat(const ChatTemplate& owner, const Conversation& conversation)
    : owner_(owner) {
  Json messages = Json::array();
  for (const Json& message : conversation.messages) {
    const auto structured = conversation.structured_results.find(messages.size());
    messages.push_back(owner.as_read(message, structured == conversation.structured_results.end()
                                                  ? nullptr
                                                  : &structured->second));
  }
  const std::string text = fmt::format(R"({{"messages":{},"variables":{}}})", messages.dump(),
                                       conversation.variables.dump());
  Reply reply("the chat template cannot take the messages");
  handle_.reset(reply.check(hone_chat_new(slice(text), reply.out())), hone_chat_free);
}

std::string ChatTemplate::Chat::render(std::size_t count, bool add_generation_prompt) const {
  const TimeLimit limit;
  Reply reply("the chat template failed");
  const bool rendered = hone_template_render(owner_.handle_.get(), handle_.get(), count,
                                             add_generation_prompt, reply.out());
  // This is not one row's fault, and each row that met it would take seconds.
  if (!rendered && reply.bytes().starts_with("engine ran out of fuel")) {
    fail(Code::kFailedPrecondition, "the chat template takes too many steps; does a loop not end?");
  }
  reply.check(rendered);
  return std::string(reply.bytes());
}

}  // namespace hone::data
