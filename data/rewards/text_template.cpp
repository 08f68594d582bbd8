#include "data/rewards/text_template.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <span>

#include "common/base/text.h"
#include "data/rows/row_form.h"

namespace hone::data {
namespace {

// A field's name may differ in letter case and spaces, as in the shapes of rows.
Json member_of(const Json& whole, const std::string& name) {
  if (std::size_t index = 0; whole.is_array())
    return absl::SimpleAtoi(name, &index) && index < whole.size() ? whole[index] : Json();
  if (!whole.is_object()) return {};
  if (whole.contains(name)) return whole[name];
  for (const auto& [typed, value] : whole.items()) {
    if (plain_name(typed) == plain_name(name)) return value;
  }
  return {};
}

Json follow(Json value, std::span<const std::string> path) {
  for (const std::string& name : path) value = member_of(unquoted(std::move(value)), name);
  return value;
}

std::string spelt(const Json& value) {
  return value.is_null() ? "" : value.is_string() ? value.get<std::string>() : python_json(value);
}

}  // namespace

TextTemplate::TextTemplate(const std::string& text, const std::string& source) : source_(source) {
  using enum Piece::Kind;
  for (std::size_t at = 0;;) {
    const std::size_t open = text.find("{{", at);
    const std::size_t close = text.find("}}", open);
    pieces_.push_back({kText, text.substr(at, close == std::string::npos ? close : open - at)});
    if (close == std::string::npos) return;
    const std::string name(stripped(std::string_view(text).substr(open + 2, close - open - 2)));
    const std::vector<std::string> path =
        absl::StrSplit(name, absl::ByAnyChar(".[]"), absl::SkipEmpty());
    if (path.size() > 1 && path[0] == "item") {
      pieces_.push_back({kItem, name, {path.begin() + 1, path.end()}});
    } else if (name == "sample.output_text") {
      pieces_.push_back({kAnswer});
    } else if (path.size() > 1 && path[0] == "sample" && path[1] == "output_json") {
      pieces_.push_back({kAnswerAsJson, name, {path.begin() + 2, path.end()}});
    } else {
      refuse("{}: '{:.60}' is not item.FIELD, sample.output_text or sample.output_json", source,
             name);
    }
    at = close + 2;
  }
}

std::string TextTemplate::fill(const Graded& graded) const {
  using enum Piece::Kind;
  std::string text;
  for (const Piece& piece : pieces_) {
    if (piece.kind == kText) text += piece.text;
    if (piece.kind == kAnswer) text += graded.answer;
    if (piece.kind == kAnswerAsJson)
      text += spelt(follow(answer_as_json(graded.answer).value_or(Json()), piece.path));
    if (piece.kind != kItem) continue;
    const Json value =
        follow(member_of(graded.item, piece.path.front()), std::span(piece.path).subspan(1));
    if (stripped(spelt(value)).empty())
      refuse("{} reads {}, and the row has none", source_, piece.text);
    text += spelt(value);
  }
  return text;
}

std::optional<Json> answer_as_json(const std::string& answer) try {
  return parse_json(answer, "");
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace hone::data
