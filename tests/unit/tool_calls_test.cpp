#include "data/chat/tool_calls.h"

#include <gmock/gmock.h>

#include <random>

namespace hone::data {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

const std::vector<std::string>& forms_of_one_call() {
  static const std::vector<std::string> kForms = {
      R"(Let me see {. <tool_call>{"name": "find", "arguments": {"n": 2, "q": "a, \"b\" }"}}</tool_call>)",
      R"({"name": "find", "parameters": {"q": "a, \"b\" }", "n": 2.0}}<|eom_id|>)",
      R"([TOOL_CALLS][{"name": "find", "arguments": "{\"q\": \"a, \\\"b\\\" }\", \"n\": 2}", "id": "x"}])",
      R"([TOOL_CALLS]find[CALL_ID]abc[ARGS]{"q": "a, \"b\" }", "n": 2}</s>)",
      ("<tool_call>\n<function=find>\n<parameter=q>\na, \"b\" "
       "}\n</parameter>\n<parameter=n>\n2\n</parameter>\n</function>"),
      R"( to=functions.find<|channel|>commentary json<|message|>{"q": "a, \"b\" }", "n": 2}<|call|>)",
      R"(<|tool_call>call:find{n:2,q:<|"|>a, "b" }<|"|>}<tool_call|>)",
      R"(<function_calls>find(q="a, \"b\" }", n=2)</function_calls>)",
      R"(<think>{"name": "other", "arguments": {}}</think>{"name": "find", "arguments": {"q": "a, \"b\" }", "n": 2}})"};
  return kForms;
}

TEST(ToolCalls, EveryFamilysFormGivesTheSameCall) {
  const ToolCall wanted{"find", {{"q", "a, \"b\" }"}, {"n", 2}}};
  for (const std::string& form : forms_of_one_call())
    EXPECT_THAT(parse_tool_calls(form), ElementsAre(wanted)) << form;
}

TEST(ToolCalls, SeveralAreFoundInOrder) {
  for (const char* answer :
       {R"({"name": "f", "arguments": {}} {"name": "g", "arguments": {}})",
        "[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]g[ARGS]{}", "<function_calls>f()\ng()</function_calls>"})
    EXPECT_THAT(parse_tool_calls(answer), ElementsAre(ToolCall{"f", nlohmann::json::object()},
                                                      ToolCall{"g", nlohmann::json::object()}))
        << answer;
}

TEST(ToolCalls, PlainAnswersAndUnfinishedCallsAreNone) {
  for (const char* answer :
       {"", "f(x) is {1, 2}", R"({"name": "Ann"})", R"({"name": "f", "arguments": {"a": 1})",
        "<function=f><parameter=a>1"})
    EXPECT_THAT(parse_tool_calls(answer), IsEmpty()) << answer;
}

TEST(ToolCalls, AnyJumbleOfFormsIsReadToItsEnd) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  for (int trial = 0; trial < 2000; ++trial) {
    std::string answer;
    for (int piece = 0; piece < 4; ++piece) {
      const std::string& form = forms_of_one_call()[random() % forms_of_one_call().size()];
      answer += form.substr(random() % form.size(), random() % 60);
    }
    EXPECT_LE(parse_tool_calls(answer).size(), 4) << answer;
  }
}

}  // namespace
}  // namespace hone::data
