#pragma once

#include <string>
#include <vector>

#include "common/json.h"

namespace hone::data {

// Messages in one form, whichever of the usual ones the row used.
struct Conversation {
  // Each has a lower-case `role` and a string `content`; tool arguments are objects.
  std::vector<Json> messages;
  // Of each message: whether it is an answer that is to be learnt.
  std::vector<bool> learnt;
  // For the template: the row's `tools`, `documents` and `chat_template_kwargs`.
  Json variables = Json::object();

  explicit Conversation(const Json& row);

  // Adds the row's list of messages `field`. A string there is one message from `role`, if given.
  void append(const Json& row, const std::string& field, bool learn_answers,
              const std::string& role = "");
};

// Whether the row has the field with a value other than null.
bool has(const Json& row, const std::string& field);

}  // namespace hone::data
