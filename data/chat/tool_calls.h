// The calls of tools in an answer, as the chat templates of the known families write them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/base/json.h"

namespace hone::data {

struct ToolCall {
  std::string name;
  // Equal whatever the order of the keys, and the spaces between them.
  nlohmann::json arguments;

  bool operator==(const ToolCall&) const = default;
};

// `answer` has its special tokens. What its reasoning mentions, and a call that is cut off, are
// none.
std::vector<ToolCall> parse_tool_calls(std::string_view answer);

}  // namespace hone::data
