#pragma once

#include <vector>

#include "common/base/json.h"

namespace hone::data {

// What a grader sees.
struct Graded {
  // The row's fields.
  const Json& item;
  const std::string& answer;
};

// A grader's text, in which `{{item.FIELD}}` stands for a field of the row,
// `{{sample.output_text}}` for the answer, and `{{sample.output_json.FIELD}}` for a field of an
// answer that is JSON. A path may go on by `.FIELD` and `[INDEX]`.
class TextTemplate {
 public:
  // Refuses any other name. `source` opens the messages.
  TextTemplate(const std::string& text, const std::string& source);

  // Refuses a row that lacks a field. What the answer lacks is empty.
  std::string fill(const Graded& graded) const;

 private:
  struct Piece {
    enum class Kind { kText, kItem, kAnswer, kAnswerAsJson };
    Kind kind;
    // As it was typed.
    std::string text;
    std::vector<std::string> path;
  };

  std::string source_;
  std::vector<Piece> pieces_;
};

// Nothing if it is not JSON, or is nested too deep.
std::optional<Json> answer_as_json(const std::string& answer);

}  // namespace hone::data
