#include "data/chat/built_in_templates.h"

namespace hone::data {
namespace {

// Opens each of them. It sets `system`, the text of the first message with the tools, or none; and
// `turns`, the other messages. `role_of` and `text_of` write calls and results in Hermes' tags,
// which llama.cpp and vLLM read.
constexpr const char* kTools = R"({%- macro role_of(turn) %}
    {{- 'user' if turn.role in ['tool', 'ipython', 'function'] else turn.role }}
{%- endmacro %}
{%- macro text_of(turn) %}
    {%- if turn.role in ['tool', 'ipython', 'function'] %}
        {{- '<tool_response>\n' ~ (turn.content if turn.content is string else turn.content | tojson) ~ '\n</tool_response>' }}
    {%- else %}
        {{- turn.content or '' }}
    {%- endif %}
    {%- for entry in turn.tool_calls or [] %}
        {%- set wanted = entry.function or entry %}
        {{- '\n' if turn.content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": ' ~ wanted.name | tojson ~ ', "arguments": ' }}
        {{- wanted.arguments if wanted.arguments is string else (wanted.arguments or {}) | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
{%- endmacro %}
{%- macro offer(tools) %}
    {{- 'You can use these tools:\n<tools>\n' }}
    {%- for tool in tools %}
        {{- tool | tojson ~ '\n' }}
    {%- endfor %}
    {{- '</tools>\nTo use one, write:\n<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>' }}
{%- endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{%- set turns = messages[1:] if has_system else messages %}
{%- set system = messages[0].content if has_system else none %}
{%- set system = (system ~ '\n\n' if system else '') ~ offer(tools) if tools else system %}
)";

constexpr const char* kAlpaca = R"({{- bos_token or '' }}
{%- if system is none %}
    {{- 'Below is an instruction that describes a task. ' }}
    {{- 'Write a response that appropriately completes the request.\n\n' }}
{%- else %}
    {{- system ~ '\n\n' }}
{%- endif %}
{%- for turn in turns %}
    {%- if turn.role == 'assistant' %}
        {{- '### Response:\n' ~ text_of(turn) ~ eos_token ~ ('' if loop.last else '\n\n') }}
    {%- else %}
        {{- ('' if turn.role == 'system' else '### Instruction:\n') ~ text_of(turn) ~ '\n\n' }}
    {%- endif %}
{%- endfor %}
{{- '### Response:\n' if add_generation_prompt else '' }})";

constexpr const char* kChatMl =
    R"({{- '' if system is none else '<|im_start|>system\n' ~ system ~ '<|im_end|>\n' }}
{%- for turn in turns %}
    {{- '<|im_start|>' ~ role_of(turn) ~ '\n' ~ text_of(turn) ~ '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }})";

constexpr const char* kGemma = R"({{- bos_token or '' }}
{%- set lead = '' if system is none else system ~ '\n\n' %}
{%- for turn in turns %}
    {{- '<start_of_turn>' ~ ('model' if turn.role == 'assistant' else role_of(turn)) ~ '\n' }}
    {{- (lead if loop.first else '') ~ text_of(turn) | trim ~ '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' }})";

constexpr const char* kLlama3 = R"({{- bos_token or '' }}
{%- if system is not none %}
    {{- '<|start_header_id|>system<|end_header_id|>\n\n' ~ system | trim ~ '<|eot_id|>' }}
{%- endif %}
{%- for turn in turns %}
    {{- '<|start_header_id|>' ~ role_of(turn) ~ '<|end_header_id|>\n\n' }}
    {{- text_of(turn) | trim ~ '<|eot_id|>' }}
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt else '' }})";

constexpr const char* kMistral = R"({{- bos_token or '' }}
{%- set lead = '' if system is none else system ~ '\n\n' %}
{%- for turn in turns %}
    {%- if turn.role == 'assistant' %}
        {{- ' ' ~ text_of(turn) ~ eos_token }}
    {%- else %}
        {{- ' [INST] ' ~ (lead if loop.first else '') ~ text_of(turn) ~ ' [/INST]' }}
    {%- endif %}
{%- endfor %})";

}  // namespace

const std::map<std::string, std::string>& built_in_templates() {
  static const std::string kLead = kTools;
  static const std::map<std::string, std::string> kTemplates = {{"alpaca", kLead + kAlpaca},
                                                                {"chatml", kLead + kChatMl},
                                                                {"gemma", kLead + kGemma},
                                                                {"llama3", kLead + kLlama3},
                                                                {"mistral", kLead + kMistral}};
  return kTemplates;
}

}  // namespace hone::data
