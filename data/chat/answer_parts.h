// What a model writes, as a chat API shows it: its reasoning, its text and its calls of tools.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "data/chat/tool_calls.h"

namespace hone::data {

struct AnswerParts {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;
};

class AnswerSplitter {
 public:
  // `prompt_end` is the last of the text that the model continues. Without `tools`, nothing is a
  // call.
  AnswerSplitter(std::string_view prompt_end, std::set<std::string> tools,
                 std::vector<std::string> stops);

  // The text has its special tokens, but no end token.
  AnswerParts whole(std::string_view text) const { return split(text, true); }
  // Of an answer that goes on: only what its parts will begin with, whatever follows. It has no
  // calls.
  AnswerParts so_far(std::string_view text) const { return split(text, false); }

 private:
  AnswerParts split(std::string_view text, bool is_whole) const;
  // Returns what follows the reasoning.
  std::string_view take_reasoning(std::string_view text, bool is_whole, AnswerParts& parts) const;
  void take_content(std::string_view text, bool is_whole, AnswerParts& parts) const;

  // The mark that ends the reasoning, if the prompt has opened that.
  std::string_view open_until_;
  // gpt-oss writes messages to several channels, each with a header.
  bool has_channels_;
  std::set<std::string> tools_;
  std::vector<std::string> stops_;
};

}  // namespace hone::data
