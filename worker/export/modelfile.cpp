#include "worker/export/modelfile.h"

#include "common/base/jobs.h"
#include "data/chat/chat_template.h"
#include "data/chat/text_files.h"
#include "data/tokenizers/tokenizer.h"

namespace hone::exports {
namespace {

// What a template writes before, between and after the texts of messages in those roles, when it
// asks for an answer. Empty if it fails, or loses one.
std::vector<std::string> frame_of(const data::ChatTemplate& chat_template,
                                  const std::vector<std::string>& roles) try {
  data::Conversation conversation;
  for (const std::string& role : roles)
    conversation.messages.push_back(
        {{"role", role}, {"content", fmt::format("traced{}text", conversation.messages.size())}});
  conversation.learnt.resize(roles.size());
  std::string rest =
      data::ChatTemplate::Chat(chat_template, conversation).render(roles.size(), true);
  std::vector<std::string> pieces;
  for (const Json& message : conversation.messages) {
    const std::string mark = message["content"];
    const std::size_t at = rest.find(mark);
    if (at == std::string::npos) return {};
    pieces.push_back(rest.substr(0, at));
    rest.erase(0, at + mark.size());
  }
  pieces.push_back(rest);
  return pieces;
} catch (const Error& error) {
  if (error.code() != Code::kInvalidArgument) throw;
  return {};
}

// Go reads a string as JSON writes it, so no text can open an action or close the file's quotes.
std::string go_literal(const std::string& text) {
  return text.empty() ? "" : "{{ " + Json(text).dump() + " }}";
}

std::string go_template(const data::Tokenizer& tokenizer, Reporter& reporter) {
  const data::TokenizerDefinition& definition = tokenizer.definition();
  const data::ChatTemplate chat_template(definition.chat_templates.at(data::kDefaultTemplate),
                                         definition.named_tokens, timestamp_now().seconds(), false);
  std::vector<std::string> turns = frame_of(chat_template, {"user", "assistant", "user"});
  std::vector<std::string> with_system = frame_of(chat_template, {"system", "user"});
  if (turns.empty())
    refuse(
        "the chat template cannot be written for Ollama, as it does not keep a plain conversation; "
        "use --format gguf");
  if (with_system.empty()) with_system = {turns.front(), "\n\n"};
  if (chat_template.mentions("tools"))
    reporter.warn(
        "the Modelfile's template writes no tools; llama.cpp's server and vLLM use the whole "
        "template");
  // Ollama adds the start token, where the file says so.
  const std::vector<data::Token> framed = tokenizer.encode("a", true);
  const std::string start = framed.front().source.end == framed.front().source.begin
                                ? tokenizer.decode({&framed.front().id, 1}, true)
                                : "";
  const auto opening = [&](const std::string& text) {
    return go_literal(text.substr(text.starts_with(start) ? start.size() : 0));
  };
  return "{{ if .System }}" + opening(with_system[0]) + "{{ .System }}" +
         go_literal(with_system[1]) + "{{ else }}" + opening(turns[0]) +
         "{{ end }}\n"
         "{{- range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}\n"
         "{{- if eq .Role \"user\" }}{{ .Content }}{{ if $last }}" +
         go_literal(turns[3]) + "{{ else }}" + go_literal(turns[1]) +
         "{{ end }}\n"
         "{{- else if eq .Role \"assistant\" }}{{ .Content }}{{ if not $last }}" +
         go_literal(turns[2]) +
         "{{ end }}{{ end }}\n"
         "{{- end }}";
}

}  // namespace

std::string make_modelfile(const fs::path& text, const arch::Architecture& model,
                           Reporter& reporter) {
  const data::Tokenizer tokenizer(data::read_tokenizer(text, model.tokenizer));
  const bool chats = tokenizer.definition().chat_templates.contains(data::kDefaultTemplate);
  std::string file = fmt::format("FROM ./model.gguf\nTEMPLATE \"\"\"{}\"\"\"\n",
                                 chats ? go_template(tokenizer, reporter) : "{{ .Prompt }}");
  for (const std::int32_t id : data::read_stop_tokens(text)) {
    const std::string stop =
        id >= 0 ? tokenizer.decode({&id, 1}, /*keep_special_tokens=*/true) : "";
    if (!stop.empty() && stop.find_first_of("\"\r\n") == std::string::npos)
      file += fmt::format("PARAMETER stop \"{}\"\n", stop);
  }
  // Ollama's own default would change what the model has learnt to say.
  return file + "PARAMETER repeat_penalty 1\n";
}

}  // namespace hone::exports
