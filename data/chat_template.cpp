#include "data/chat_template.h"

#include <ranges>
#include <regex>

#include "data/bridge_call.h"
#include "data/built_in_templates.h"
#include "data/images/references.h"

namespace hone::data {
namespace {

// transformers' `generation` blocks only mark answers, which Hone finds by itself. Jinja also reads
// every line end as a line feed.
std::string plain_jinja(std::string source) {
  static const std::regex kOpen(R"((\{%[-+]?\s*)generation(\s*[-+]?%\}))");
  static const std::regex kClose(R"((\{%[-+]?\s*)endgeneration(\s*[-+]?%\}))");
  static const std::regex kLineEnd("\r\n?");
  source = std::regex_replace(source, kOpen, "$1if true$2");
  source = std::regex_replace(source, kClose, "$1endif$2");
  return std::regex_replace(source, kLineEnd, "\n");
}

}  // namespace

std::optional<std::string> template_source(const std::string& name_or_text) {
  if (name_or_text == "none") return std::nullopt;
  if (name_or_text.find("{{") == std::string::npos) {
    const auto& built_in = built_in_templates();
    if (built_in.contains(name_or_text)) return built_in.at(name_or_text);
    refuse("chat_template: '{}' is not {}, none, a file or Jinja text", name_or_text,
           fmt::join(std::views::keys(built_in), ", "));
  }
  return name_or_text;
}

std::string taking_image_parts(const std::string& source) {
  if (std::regex_search(source, std::regex(R"(['"]image['"])"))) return source;
  return R"({%- set as_text = namespace(messages=[], content='') -%}
{%- for message in messages -%}
  {%- set as_text.content = message.content if message.content is string else '' -%}
  {%- for part in ([] if message.content is string else message.content or []) -%}
    {%- set as_text.content = as_text.content + ('<image>\n' if part.type == 'image' else part.text) -%}
  {%- endfor -%}
  {%- set as_text.messages = as_text.messages + [dict(message, content=as_text.content)] -%}
{%- endfor -%}
{%- set messages = as_text.messages %}
)" + source;
}

ChatTemplate::ChatTemplate(const std::string& source, Json variables, std::int64_t now,
                           bool sees_images)
    : variables_(std::move(variables)), sees_images_(sees_images) {
  Reply reply("the chat template cannot be read");
  handle_.reset(reply.check(hone_template_new(slice(plain_jinja(source)), now, reply.out())),
                hone_template_free);

  // A sample conversation shows which form of content the template reads, and how an answer ends.
  const std::string question = "A sample question";
  const std::string answer = "A sample answer";
  const std::vector<Json> sample = {{{"role", "user"}, {"content", question}},
                                    {{"role", "assistant"}, {"content", answer}}};
  std::string reason = "it leaves out the messages' text";
  for (const bool parts : {false, true}) {
    wants_parts_ = parts;
    try {
      const std::string text = Chat(*this, sample, Json::object()).render(sample.size(), false);
      const std::size_t at = text.rfind(answer);
      if (at == std::string::npos || text.find(question) == std::string::npos) continue;
      answer_suffix_ = text.substr(at + answer.size());
      return;
    } catch (const Error& error) {
      if (error.code() != Code::kInvalidArgument) throw;
      if (!parts) reason = error.what();
    }
  }
  refuse("the chat template cannot render a question and its answer: {}", reason);
}

ChatTemplate::Chat::Chat(const ChatTemplate& owner, std::span<const Json> messages,
                         const Json& row_variables)
    : owner_(owner) {
  Json variables = {{"tools", nullptr}, {"documents", nullptr}};
  variables.update(owner.variables_);
  variables.update(row_variables);
  Json& list = variables["messages"] = Json::array();
  for (Json message : messages) {
    if (owner.wants_parts_ && owner.sees_images_) {
      message["content"] = as_parts(message["content"].get<std::string>());
    } else if (owner.wants_parts_) {
      message["content"] = Json::array({{{"type", "text"}, {"text", message["content"]}}});
    }
    list.push_back(std::move(message));
  }
  Reply reply("the chat template cannot take the messages");
  handle_.reset(reply.check(hone_chat_new(slice(variables.dump()), reply.out())), hone_chat_free);
}

std::string ChatTemplate::Chat::render(std::size_t count, bool add_generation_prompt) const {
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
