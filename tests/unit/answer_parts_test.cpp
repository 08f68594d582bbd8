#include "data/chat/answer_parts.h"

#include <gtest/gtest.h>

#include <random>

namespace hone::data {
namespace {

struct SplitCase {
  std::string prompt_end;
  std::string text;
  std::string reasoning;
  std::string content;
  std::size_t calls;
};

TEST(AnswerSplitter, KnowsEachFamilysMarks) {
  const std::string call = R"({"name": "f", "arguments": {"a": 1}})";
  for (
      const SplitCase& one : std::vector<SplitCase>{
          {"", " plain <b> \n", "", " plain <b> \n", 0},
          {"", "<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes.", 0},
          {"<think>\n", "Hm " + call + "</think>So.", "Hm " + call, "So.", 0},
          {"", "[THINK]Cut off", "Cut off", "", 0},
          {"", "<|channel>thought\nHm<channel|><|tool_call>call:f{a:1}<tool_call|>", "Hm", "", 1},
          {"", "Wait.\n<tool_call>" + call + "</tool_call>", "", "Wait.", 1},
          {"", "<tool_call>{broken", "", "<tool_call>{broken", 0},
          {"", call, "", "", 1},
          {"", R"({"name": "Ada", "parameters": 1})", "", R"({"name": "Ada", "parameters": 1})", 0},
          {"", R"([TOOL_CALLS]f[ARGS]{"a": 1})", "", "", 1},
          {"", "One STOP two", "", "One ", 0},
          {"<|start|>assistant",
           "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>So",
           "Hm", "So", 0},
          {"<|start|>assistant", R"( to=functions.f<|channel|>commentary json<|message|>{"a": 1})",
           "", "", 1}}) {
    const AnswerParts parts = AnswerSplitter(one.prompt_end, {"f"}, {"STOP"}).whole(one.text);
    EXPECT_EQ(parts.reasoning, one.reasoning) << one.text;
    EXPECT_EQ(parts.content, one.content) << one.text;
    EXPECT_EQ(parts.calls.size(), one.calls) << one.text;
  }
}

TEST(AnswerSplitter, NeverTakesBackWhatItHasGiven) {
  const std::vector<std::string> words = {"<think>",
                                          "</think>",
                                          "[THINK]",
                                          "<tool_call>",
                                          "</tool_call>",
                                          " ",
                                          "\n",
                                          "a",
                                          "ST",
                                          "OP",
                                          "<",
                                          "[",
                                          "{",
                                          "<|message|>",
                                          "<|end|>",
                                          "analysis",
                                          R"({"name": "f", "arguments": {}})"};
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 5000; ++trial) {
    const AnswerSplitter splitter(std::array{"", "<think>", "<|start|>assistant"}[trial % 3],
                                  trial % 2 ? std::set<std::string>{"f"} : std::set<std::string>(),
                                  {"STOP"});
    std::string text;
    for (unsigned count = random() % 8; count > 0; --count) text += words[random() % words.size()];
    const AnswerParts whole = splitter.whole(text);
    for (std::size_t size = 0; size <= text.size(); ++size) {
      const AnswerParts part = splitter.so_far(text.substr(0, size));
      ASSERT_TRUE(whole.content.starts_with(part.content)) << text << " at " << size;
      ASSERT_TRUE(whole.reasoning.starts_with(part.reasoning)) << text << " at " << size;
    }
  }
}

}  // namespace
}  // namespace hone::data
