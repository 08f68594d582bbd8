// The answers of a preference pair or of a verdict, each as a row that could be learnt by itself.
#pragma once

#include "data/rows/row_form.h"

namespace hone::data {

struct Answer {
  // It has a `completion`, and unless the answers have no common start a `prompt`. Each is a text
  // or a list of messages.
  Row row;
  // The prompt was cut from the answers' texts, so they are written out, and not a chat.
  bool is_written_out = false;
};

// The chosen one comes first. The row is not of token ids.
std::vector<Answer> answers_of(const Row& row, const RowForm& form);

// Whether a verdict's label says that its answer is good.
bool is_good(const Row& verdict);

}  // namespace hone::data
