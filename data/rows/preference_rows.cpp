#include "data/rows/preference_rows.h"

#include <algorithm>

#include "common/base/text.h"

namespace hone::data {
namespace {

// In bytes. Two answers to a prompt that is not there may begin with a word or two in common.
constexpr std::size_t kShortestCommonPrompt = 24;

// Whatever the order of their fields.
bool is_same(const Json& one, const Json& other) {
  return nlohmann::json(one) == nlohmann::json(other);
}

// Empty if it is no message.
std::string role_of(const Json& message, const RowForm& form) {
  if (!message.is_object()) return "";
  for (const auto& [name, value] : message.items()) {
    if (form.name_in_message(name) == "role" && value.is_string())
      return form.role(value.get<std::string>());
  }
  return "";
}

// A list of messages if it holds any, even as JSON in a cell; otherwise its text.
Json messages_or_text(const Json& typed, const std::string& field, const RowForm& form) {
  Json list = unquoted(typed);
  if (list.is_object()) list = Json::array({list});
  if (list.is_array() && !list.empty() && !role_of(list[0], form).empty()) return list;
  if (typed.is_structured()) refuse("{} must be a text or a list of messages", field);
  return text_of(typed, field);
}

Json message(const char* role, const std::string& text) {
  return {{"role", role}, {"content", text}};
}

// Null if the row has none. OpenAI's `input` also holds the tools.
Json prompt_of(Json& fields, const RowForm& form) {
  if (const Json input = unquoted(fields.value("input", Json())); input.contains("messages")) {
    if (input.contains("tools")) fields["tools"] = input["tools"];
    return messages_or_text(input["messages"], "input", form);
  }
  for (const std::string name :
       {"prompt", "messages", "conversations", "instruction", "question"}) {
    const Json given = fields.value(name, Json(""));
    if (given.is_string() && given.get_ref<const std::string&>().empty()) continue;
    if (Json own = messages_or_text(given, name, form); own.is_array()) return own;
    Json turns = Json::array();
    for (const Json& pair : unquoted(fields.value("history", Json::array()))) {
      if (!pair.is_array() || pair.size() != 2)
        refuse("history must be a list of [instruction, output] pairs");
      turns.push_back(message("user", text_of(pair[0], "history")));
      turns.push_back(message("assistant", text_of(pair[1], "history")));
    }
    if (turns.empty()) return request_of(fields, name);
    turns.push_back(message("user", request_of(fields, name)));
    return turns;
  }
  return fields.contains("input") ? messages_or_text(fields["input"], "input", form)
                                  : fields.value("prompt", Json());
}

// Takes it off the answers, and leaves each at least its last message. One chat alone has all but
// that as its prompt.
Json take_common_messages(std::vector<Json>& answers) {
  const Json& first = answers.front();
  const Json& last = answers.back();
  std::size_t count = 0;
  while (count + 1 < std::min(first.size(), last.size()) && is_same(first[count], last[count]))
    ++count;
  const auto end = static_cast<std::ptrdiff_t>(count);
  Json prompt = count > 0 ? Json(first.begin(), first.begin() + end) : Json();
  for (Json& answer : answers) answer.erase(answer.begin(), answer.begin() + end);
  return prompt;
}

// The same for texts. As in TRL, a space before the first difference goes with the answers.
Json take_common_text(std::vector<Json>& answers) {
  const std::string first = answers.front();
  const std::string last = answers.back();
  std::size_t count = std::ranges::mismatch(first, last).in1 - first.begin();
  if (count > 0 && (count == std::min(first.size(), last.size()) || first[count - 1] == ' '))
    --count;
  while (count > 0 && (first[count] & 0xc0) == 0x80) --count;
  answers = {first.substr(count), last.substr(count)};
  return first.substr(0, count);
}

}  // namespace

std::vector<Answer> answers_of(const Row& row, const RowForm& form) {
  static const Shape kCompletion{Shape::Kind::kCompletion, "", {"prompt", "completion"}, {}};
  const bool is_pair = row.shape->kind == Shape::Kind::kPreference;
  Json fields = row.fields;
  std::vector<Json> answers;
  for (const std::string& name : std::span(row.shape->required).first(is_pair ? 2 : 1)) {
    answers.push_back(messages_or_text(fields[name], name, form));
    fields.erase(name);
  }
  if (answers.front().is_array() != answers.back().is_array())
    refuse("{} must both be texts, or both be lists of messages",
           fmt::join(row.shape->required, " and "));

  Json prompt = prompt_of(fields, form);
  // Such a list is the whole chat, and a prompt beside it only repeats its start.
  bool are_chats =
      answers.front().is_array() && role_of(answers.front().front(), form) != "assistant";
  Json opening = Json::array();
  if (are_chats && prompt.is_array()) {
    const auto first = std::find_if(prompt.begin(), prompt.end(), [&](const Json& turn) {
      return is_same(turn, answers.front().front());
    });
    are_chats = first != prompt.end();
    opening = Json(prompt.begin(), first);
  }
  const bool is_written_out = prompt.is_null() && answers.front().is_string();
  if (is_written_out && !is_pair) refuse("it has no prompt");
  if (are_chats) prompt = take_common_messages(answers);
  if (are_chats && prompt.is_array()) prompt.insert(prompt.begin(), opening.begin(), opening.end());
  if (!are_chats && !fields.contains("prompt") && prompt.is_array() &&
      role_of(prompt.back(), form) == "assistant")
    refuse(
        "its messages end with an answer, so they are not the prompt; map that field to null with "
        "rename_columns");
  if (is_written_out) prompt = take_common_text(answers);
  if (is_written_out && !row.unused.empty() &&
      prompt.get_ref<const std::string&>().size() < kShortestCommonPrompt) {
    refuse(
        "it has no prompt, and its answers hardly begin alike; with rename_columns, map the prompt "
        "among [{}] to prompt, or else those to null",
        fmt::join(row.unused, ", "));
  }

  for (const char* read : {"prompt", "input", "context"}) fields.erase(read);
  if (!prompt.is_null()) fields["prompt"] = prompt;
  std::vector<Answer> rows;
  for (const Json& answer : answers) {
    fields["completion"] = answer;
    rows.push_back({{&kCompletion, fields}, is_written_out});
  }
  return rows;
}

bool is_good(const Row& verdict) {
  const std::string& name = verdict.shape->required.back();
  const Json& label = verdict.fields[name];
  if (is_bad_verdict(label)) return false;
  const std::string word = plain_name(label.is_string() ? label.get<std::string>() : "");
  constexpr std::array kGood = {"yes", "good", "right", "correct", "chosen", "desirable"};
  if (truth_of(label) != true && std::ranges::count(kGood, word) == 0)
    refuse("{} must be true or false, got {:.40}", name, label.dump());
  return true;
}

}  // namespace hone::data
