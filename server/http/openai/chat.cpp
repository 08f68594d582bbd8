#include <absl/strings/ascii.h>

#include "common/base/hash.h"
#include "server/http/openai/chat_request.h"
#include "server/http/openai/routes.h"
#include "server/service/chat_sessions.h"

namespace hone::server::http {
namespace {

using v1::ChatPiece;

Json token_object(const ChatPiece::LogProb& entry) {
  const std::string& token = entry.token();
  const bool is_whole = token.find("\uFFFD") == std::string::npos;
  // JSON has no infinity, and OpenAI writes this in its place.
  return {
      {"token", token},
      {"logprob", std::max(-9999.0, entry.logprob())},
      {"bytes", is_whole ? Json(std::vector<std::uint8_t>(token.begin(), token.end())) : Json()}};
}

Json logprobs_object(const ChatPiece& piece) {
  Json content = Json::array();
  for (const ChatPiece::LogProb& entry : piece.logprobs()) {
    Json own = token_object(entry);
    Json& others = own["top_logprobs"] = Json::array();
    for (const ChatPiece::LogProb& other : entry.top_logprobs())
      others.push_back(token_object(other));
    content.push_back(std::move(own));
  }
  return {{"content", content}, {"refusal", nullptr}};
}

// A message, or the delta of one.
Json message_object(const ChatPiece& piece, bool is_delta) {
  Json message = Json::object();
  if (!piece.content().empty()) message["content"] = piece.content();
  if (!piece.reasoning().empty()) message["reasoning_content"] = piece.reasoning();
  for (int index = 0; const ChatPiece::ToolCall& call : piece.tool_calls()) {
    // Mistral's templates take only ids of nine letters and digits.
    Json entry = {{"id", random_id().substr(0, 9)},
                  {"type", "function"},
                  {"function", {{"name", call.name()}, {"arguments", call.arguments()}}}};
    if (is_delta) entry["index"] = index++;
    message["tool_calls"].push_back(std::move(entry));
  }
  return message;
}

// Does `work`, and says of a model that cannot be had what OpenAI says.
template <class Work>
auto naming_the_model(const Work& work) try {
  return work();
} catch (const Error& error) {
  if (error.code() != Code::kNotFound) throw;
  throw ApiError(404, error.what(), "model", "model_not_found");
}

class ChatCompletion {
 public:
  explicit ChatCompletion(const Request& request)
      : asked_(request.call(), Parameters(request.json())),
        call_(request.call(), asked_.settings, asked_.wants_base, asked_.chat),
        answers_(asked_.chat.generation().n()) {}

  bool streams() const { return asked_.streams; }

  Json whole() {
    while (!is_done()) {
      for (const ChatPiece& piece : next_pieces()) {
        ChatPiece& answer = answers_[piece.index()];
        const std::string content = answer.content() + piece.content();
        const std::string reasoning = answer.reasoning() + piece.reasoning();
        answer.MergeFrom(piece);
        answer.set_content(content);
        answer.set_reasoning(reasoning);
      }
    }
    Json choices = Json::array();
    for (const ChatPiece& answer : answers_) {
      Json message = {{"role", "assistant"},
                      {"content", answer.tool_calls().empty() ? Json("") : Json()},
                      {"refusal", nullptr}};
      message.update(message_object(answer, false));
      choices.push_back(choice_object(answer, "message", message));
    }
    return envelope("chat.completion", choices, usage());
  }

  // An error before the first token still gets its status.
  void await_first_events() {
    while (unsent_.empty()) unsent_ = events_of(next_pieces());
  }

  std::optional<std::string> next_events() try {
    constexpr double kSecondsOfSilence = 0.5;
    for (const Stopwatch quiet; unsent_.empty() && !is_done() && !has_failed_;) {
      // A comment keeps the connection from counting as idle.
      if (quiet.seconds() > kSecondsOfSilence) return ":\n\n";
      unsent_ = events_of(next_pieces());
    }
    return unsent_.empty() ? std::nullopt : std::optional(std::exchange(unsent_, ""));
  } catch (const Error& error) {
    has_failed_ = true;
    return event_of(ApiError::of(error).to_json());
  }

 private:
  static std::string event_of(const Json& data) { return "data: " + Response(data).body + "\n\n"; }

  bool is_done() const { return ended_ == answers_.size(); }

  std::vector<ChatPiece> next_pieces() {
    std::vector<ChatPiece> pieces = naming_the_model([&] { return call_.next(); });
    for (const ChatPiece& piece : pieces) {
      if (piece.end() == ChatPiece::REFUSED || piece.end() == ChatPiece::TOO_LONG)
        throw ApiError(400, piece.refusal(), "messages",
                       piece.end() == ChatPiece::TOO_LONG ? "context_length_exceeded" : "");
      if (piece.end() == ChatPiece::END_UNSPECIFIED) continue;
      ++ended_;
      prompt_tokens_ = piece.prompt_tokens();
      completion_tokens_ += piece.completion_tokens();
    }
    return pieces;
  }

  Json choice_object(const ChatPiece& piece, const char* key, const Json& message) const {
    const bool has_ended = piece.end() != ChatPiece::END_UNSPECIFIED;
    return {{"index", piece.index()},
            {key, message},
            {"logprobs", asked_.chat.generation().has_logprobs() ? logprobs_object(piece) : Json()},
            {"finish_reason",
             has_ended ? Json(absl::AsciiStrToLower(ChatPiece::End_Name(piece.end()))) : Json()}};
  }

  Json usage() const {
    return {{"prompt_tokens", prompt_tokens_},
            {"completion_tokens", completion_tokens_},
            {"total_tokens", prompt_tokens_ + completion_tokens_}};
  }

  Json envelope(const char* object, const Json& choices, const Json& used) const {
    return {{"id", id_},           {"object", object},
            {"created", created_}, {"model", asked_.model},
            {"choices", choices},  {"usage", used}};
  }

  std::string events_of(const std::vector<ChatPiece>& pieces) {
    const auto chunk = [&](const Json& choices, const Json& used = {}) {
      return event_of(envelope("chat.completion.chunk", choices, used));
    };
    std::string events;
    // OpenAI's own helper needs the answers to begin in their order.
    for (ChatPiece opening; !pieces.empty() && begun_ < answers_.size(); ++begun_) {
      opening.set_index(static_cast<std::int32_t>(begun_));
      events += chunk(
          Json::array({choice_object(opening, "delta", {{"role", "assistant"}, {"content", ""}})}));
    }
    for (const ChatPiece& piece : pieces)
      events += chunk(Json::array({choice_object(piece, "delta", message_object(piece, true))}));
    if (!is_done()) return events;
    return events + (asked_.streams_usage ? chunk(Json::array(), usage()) : "") +
           "data: [DONE]\n\n";
  }

  ChatRequest asked_;
  ChatCall call_;
  std::string id_ = "chatcmpl-" + random_id();
  std::int64_t created_ = timestamp_now().seconds();
  std::vector<ChatPiece> answers_;
  std::size_t begun_ = 0;
  std::size_t ended_ = 0;
  std::int64_t prompt_tokens_ = 0;
  std::int64_t completion_tokens_ = 0;
  std::string unsent_;
  bool has_failed_ = false;
};

Response complete_chat(Request& request) {
  const auto completion =
      naming_the_model([&] { return std::make_shared<ChatCompletion>(request); });
  if (!completion->streams()) return completion->whole();
  completion->await_first_events();
  Response response("text/event-stream",
                    Chunks([completion] { return completion->next_events(); }));
  response.headers["X-Accel-Buffering"] = "no";
  return response;
}

}  // namespace

std::vector<Route> chat_routes() {
  return {{"POST", "/v1/chat/completions", "Chat", complete_chat}};
}

}  // namespace hone::server::http
