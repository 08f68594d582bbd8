#include "server/http/openai/chat_request.h"

#include <absl/strings/match.h>

#include "common/base/hash.h"
#include "server/http/job_keys.h"

namespace hone::server::http {
namespace {

void refuse_what_is_lacking(Parameters& body) {
  const Json empty = Json::array({Json::object(), Json::array()});
  for (const char* name : {"frequency_penalty", "presence_penalty"})
    body.refuse_unless(name, {0}, "Hone has repetition_penalty instead");
  for (const char* name : {"functions", "function_call"})
    body.refuse_unless(name, empty, "use tools");
  body.refuse_unless("logit_bias", empty, "Hone cannot favour tokens");
  body.refuse_unless("response_format", Json::array({Json{{"type", "text"}}}),
                     "Hone cannot hold a model to a format");
  body.refuse_unless("tool_choice", {"auto", "none"}, "Hone cannot make a model call a tool");
  body.refuse_unless("modalities", Json::array({Json::array({"text"})}), "answers are text");
  body.refuse_unless("store", {false}, "the server stores no chat");
  body.refuse_unless("metadata", empty, "the server stores no chat");
  body.refuse_unless("service_tier", {"auto", "default"}, "give hone.priority");
  body.refuse_unless("reasoning_effort", Json::array(),
                     "the model's template may take it in chat_template_kwargs");
  // These say who asks, and change no answer.
  for (const char* name : {"user", "safety_identifier", "prompt_cache_key"}) body.text(name);
}

void check_part(Parameters& body, const Json& part) {
  const Json type = part.is_object() ? part.value("type", Json()) : Json();
  if (type == "text") return;
  if (type != "image_url")
    body.refuse("messages", "may have only parts of the types text and image_url");
  Parameters image = Parameters(part, "messages").object("image_url");
  if (!absl::StartsWithIgnoreCase(image.required_text("url"), "data:"))
    body.refuse("messages", "must have each image as a data URL, since Hone fetches none");
  image.refuse_unless("detail", {"auto", "high"}, "the model's processor decides an image's size");
}

Json read_messages(Parameters& body) {
  Json messages = body.list("messages");
  if (messages.empty()) body.refuse("messages", "is missing, or empty");
  for (const Json& message : messages) {
    if (!message.is_object()) body.refuse("messages", "must be a list of objects");
    const Json content = message.value("content", Json());
    for (const Json& piece : content.is_array() ? content : Json::array()) check_part(body, piece);
  }
  if (messages.back().value("role", Json()) == "assistant")
    body.refuse("messages", "ends with the assistant's, and Hone does not continue an answer");
  return messages;
}

Json read_tools(Parameters& body) {
  const Json tools = body.list("tools");
  for (const Json& tool : tools) {
    if (!tool.is_object() || tool.value("type", Json()) != "function")
      body.refuse("tools", "may have only those of the type function");
    Parameters function = Parameters(tool, "tools").object("function");
    function.required_text("name");
    function.refuse_unless("strict", {false}, "Hone cannot hold a model to a schema");
  }
  return body.take("tool_choice") == "none" ? Json::array() : tools;
}

v1::Generation read_sampling(Parameters& body) {
  v1::Generation sampling;
  const auto older_limit = body.integer("max_tokens", 1, INT32_MAX);
  const auto limit = body.integer("max_completion_tokens", 1, INT32_MAX);
  if (limit && older_limit)
    body.refuse("max_tokens", "and max_completion_tokens cannot both be given");
  if (limit || older_limit) sampling.set_max_new_tokens(limit ? *limit : *older_limit);
  sampling.set_n(body.integer("n", 1, 128).value_or(1));
  sampling.set_temperature(body.number("temperature", 0, 2).value_or(1));
  // With 0, only the likeliest token is left.
  if (const auto share = body.number("top_p", 0, 1)) sampling.set_top_p(std::max(*share, 1e-9));
  sampling.set_top_k(body.integer("top_k", 0, INT32_MAX).value_or(0));
  sampling.set_min_p(body.number("min_p", 0, 1).value_or(0));
  if (const auto penalty = body.number("repetition_penalty", 1e-3, 1e3))
    sampling.set_repetition_penalty(*penalty);

  const auto alternatives = body.integer("top_logprobs", 0, 20);
  if (body.flag("logprobs").value_or(false)) {
    sampling.set_logprobs(alternatives.value_or(0));
  } else if (alternatives) {
    body.refuse("top_logprobs", "needs logprobs to be true");
  }

  constexpr std::size_t kMostStops = 16;
  constexpr std::size_t kLongestStop = 256;
  const Json one = body.take("stop");
  const Json stops = one.is_string() ? Json::array({one}) : body.list("stop");
  for (const Json& stop : stops) {
    const std::string text = stop.is_string() ? stop.get<std::string>() : "";
    if (text.empty() || text.size() > kLongestStop || stops.size() > kMostStops)
      body.refuse("stop",
                  fmt::format("may have {} strings of 1 to {} bytes", kMostStops, kLongestStop));
    sampling.add_stop(text);
  }
  return sampling;
}

}  // namespace

ChatRequest::ChatRequest(const Call& call, Parameters body) : model(body.required_text("model")) {
  refuse_what_is_lacking(body);
  Json row = {{"messages", read_messages(body)}};
  if (const Json tools = read_tools(body); !tools.empty()) row["tools"] = tools;
  if (const Json variables = body.object("chat_template_kwargs").whole(); !variables.empty())
    row["chat_template_kwargs"] = variables;
  chat.set_row(row.dump());
  *chat.mutable_generation() = read_sampling(body);
  chat.set_one_call(!body.flag("parallel_tool_calls").value_or(true));
  const auto seed = body.integer("seed", INT64_MIN, INT64_MAX);
  chat.set_seed(seed ? *seed : std::stoull(random_id().substr(0, 16), nullptr, 16));

  streams = body.flag("stream").value_or(false);
  Parameters options = body.object("stream_options");
  if (!streams && !options.whole().empty())
    body.refuse("stream_options", "needs stream to be true");
  streams_usage = options.flag("include_usage").value_or(false);
  options.refuse_unless("include_obfuscation", {false}, "chunks are not padded");
  options.refuse_unread();

  constexpr std::string_view kBase = "base:";
  wants_base = model.starts_with(kBase);
  spec::Parsed parsed;
  set_keys(call, parsed, body.object("hone").whole());
  if (parsed.spec.has_model_name_or_path()) body.refuse("model", "is also given in hone");
  if (!parsed.notices.empty()) body.refuse("hone", "has a key too many: " + parsed.notices.front());
  settings = parsed.spec;
  settings.set_model_name_or_path(wants_base ? "job:" + model.substr(kBase.size())
                                             : model_reference(call, model));
  body.refuse_unread();
}

}  // namespace hone::server::http
