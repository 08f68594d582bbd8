#include "data/rows/shape_advice.h"

#include <algorithm>
#include <optional>

namespace hone::data {

Json advise_renames(const std::vector<std::string>& columns, const std::vector<std::string>& names,
                    const std::string& text_field) {
  const auto first_of =
      [&](std::initializer_list<const char*> wanted) -> std::optional<std::size_t> {
    for (const char* name : wanted) {
      const auto found = std::ranges::find(names, name);
      if (found != names.end()) return found - names.begin();
    }
    return std::nullopt;
  };
  if (const auto chat = first_of({"conversation", "dialog", "dialogue", "chat", "turns"})) {
    return {{columns[*chat], "messages"}};
  }
  const auto question = first_of({"prompt", "instruction", "question", "query", "request",
                                  "problem", "input", "user", "human"});
  const auto answer = first_of(
      {"completion", "output", "answer", "response", "reply", "solution", "target", "assistant"});
  const auto text = first_of({"body", "content", "document", "article", "sentence", "story"});
  if (text && !question && !answer) return {{columns[*text], text_field}};

  Json renames = Json::object();
  const auto map = [&](std::optional<std::size_t> index, const char* placeholder, const char* to) {
    if (!index || names[*index] != to) renames[index ? columns[*index] : placeholder] = to;
  };
  const bool is_alpaca = question && names[*question] == "instruction";
  map(question, "YOUR_QUESTION", is_alpaca ? "instruction" : "prompt");
  if (const auto context = first_of({"input", "context"}); context && is_alpaca)
    map(context, "", "input");
  map(answer, "YOUR_ANSWER", is_alpaca ? "output" : "completion");
  return renames;
}

}  // namespace hone::data
